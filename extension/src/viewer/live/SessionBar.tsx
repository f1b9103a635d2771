import { useViewer } from "../state.ts";
import { EditButtons } from "./EditButtons.tsx";
import { targetOf } from "./Program.ts";
import { Progress } from "./Progress.tsx";
import { Sentence } from "./Sentence.tsx";
import type { Session } from "./session.ts";

const STATUS: Record<Session["status"], string> = {
  paused: "Paused",
  running: "Running",
  finished: "Finished",
  raised: "Raised",
  closed: "Closed",
};

export function SessionBar() {
  const state = useViewer();
  const { program } = state;
  const report = program.report.value;
  if (!report) return null;
  const reason = program.refusal.value || report.reason;
  return (
    <div class="nbt-session" data-status={report.status}>
      <div class="nbt-standing">
        <b aria-live="polite">{STATUS[report.status]}</b>
        {program.isRunning && <Progress />}
        {reason ? (
          <span class="nbt-reason">
            <Sentence text={reason} />
          </span>
        ) : (
          report.status === "paused" && <PauseDetails report={report} />
        )}
      </div>
      {program.isLive && <Breakpoints />}
    </div>
  );
}

function PauseDetails({ report }: { report: Session }) {
  const state = useViewer();
  if (state.end === 0) return <span>before the first op</span>;
  if (state.position.value < state.end) {
    return (
      <span>
        This is history.{" "}
        <button type="button" class="nbt-link" onClick={() => state.goTo(state.end)}>
          Return to the present
        </button>
      </span>
    );
  }
  return (
    <>
      {report.breakpoints.some(({ hit }) => hit) && <span>at a breakpoint</span>}
      <EditButtons />
    </>
  );
}

function Breakpoints() {
  const { program, selection, subject, tape } = useViewer();
  const nonfinite = program.breakpoints.filter((breakpoint) => breakpoint.nonfinite);
  const item = selection.value ? subject.value?.item : undefined;
  const target = item && !program.breakpointsAt(item).length && targetOf(item);
  return (
    <div class="nbt-stops">
      {target && (
        <button type="button" class="nbt-pill" onClick={() => program.toggle([], target)}>
          Break at <code>{"op" in target ? tape.site(target.op).name : item.title}</code>
        </button>
      )}
      {program.breakpoints.map(
        (breakpoint) =>
          !breakpoint.nonfinite && (
            <button
              key={breakpoint.id}
              type="button"
              class="nbt-pill nbt-stop"
              data-set="true"
              data-hit={breakpoint.hit}
              aria-label={`Remove the breakpoint at ${breakpoint.label}`}
              title="Remove this breakpoint"
              onClick={() => program.toggle([breakpoint])}
            >
              <code>{breakpoint.label}</code>×
            </button>
          ),
      )}
      <button
        type="button"
        class="nbt-pill nbt-stop"
        aria-pressed={nonfinite.length > 0}
        data-set={nonfinite.length > 0}
        data-hit={nonfinite.some(({ hit }) => hit)}
        onClick={() => program.toggle(nonfinite, { nonfinite: true })}
      >
        Stop at the first NaN or infinity
      </button>
      <button
        type="button"
        class="nbt-pill"
        title="End the program where it is"
        onClick={() => program.command({ do: "close" })}
      >
        Close
      </button>
    </div>
  );
}
