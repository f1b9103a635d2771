import { useViewer } from "../state.ts";
import { diagnosis, type Finding, type Report } from "./report.ts";

export function FindingsTab() {
  const { report, error } = diagnosis.use();
  const failure = error.value && <p class="nbt-failure">{error.value}</p>;
  if (!report.value) return failure || <p class="nbt-hint">Looking for faults…</p>;
  const { found, count, failures, customs } = report.value;
  return (
    <>
      {found.map((finding) => (
        <FindingView key={finding.message} finding={finding} />
      ))}
      {count > found.length && (
        <p class="nbt-hint">
          <code>tape.diagnose()</code> lists {count - found.length} more.
        </p>
      )}
      {count === 0 && (
        <p class="nbt-hint">
          No findings. The tape looked for NaNs, cut paths, unused layers, gradients that vanish or explode,
          and the usual slips with <code>.grad</code>, writes, losses, optimisers and modes.
        </p>
      )}
      {failures.map((sentence) => (
        <p key={sentence} class="nbt-hint">
          {sentence}
        </p>
      ))}
      {customs.length > 0 && <CustomCheck report={report.value} />}
      {failure}
    </>
  );
}

function FindingView({ finding }: { finding: Finding }) {
  const { highlightedOps } = useViewer();
  const { isShown, show } = diagnosis.use();
  const pressed = isShown(finding);
  const toggle = () => {
    if (pressed) highlightedOps.value = null;
    else show(finding);
  };
  return (
    <button type="button" class="nbt-finding" aria-pressed={pressed} onClick={toggle}>
      <span class="nbt-finding-kind">
        <b>{finding.kind}</b> <span>{pressed ? "Show the whole graph" : "Show where"}</span>
      </span>
      <span>
        <Prose text={finding.message} />
      </span>
      <span>
        <b>Fix:</b> <Prose text={finding.fix} />
      </span>
    </button>
  );
}

function CustomCheck({ report }: { report: Report }) {
  const { ask, waiting } = diagnosis.use();
  const names = report.customs.map((name) => `\`${name}\``).join(", ");
  const wrong = report.found.some(({ kind }) => kind === "wrong-custom-gradient");
  if (wrong) return null;
  if (report.checked || !report.checkable) {
    const text = report.checked
      ? `Finite differences show nothing wrong with the backward of ${names}.`
      : `To check the backward of ${names} takes the original program, and its inputs in full.`;
    return (
      <p class="nbt-hint">
        <Prose text={text} />
      </p>
    );
  }
  return (
    <div class="nbt-custom-check">
      <button type="button" disabled={waiting.value > 0} onClick={() => ask("check-custom-gradients")}>
        Check custom gradients
      </button>
      <p class="nbt-hint">
        <Prose text={`Runs ${names} again, to compare with finite differences.`} />
      </p>
    </div>
  );
}

function Prose({ text }: { text: string }) {
  return <>{text.split("`").map((part, i) => (i % 2 ? <code key={i}>{part}</code> : part))}</>;
}
