import { counted, formatNumber, formatSum, toReal } from "../model/format.ts";
import { useViewer } from "../state.ts";
import { type Answer, encoded, type Part, percentOf, type Query, sizeOf } from "./answer.ts";
import { inquiries, queryOf } from "./inquiry.ts";
import { Examples, Paths, Terms } from "./Shares.tsx";

export function WhyTab() {
  const inquiry = inquiries.use();
  const query = inquiry.query.value;
  const { answer, error } = inquiry.outcome.value;
  return (
    <div class="nbt-why">
      {answer ? (
        <AnswerView answer={answer} />
      ) : !query ? (
        <p class="nbt-hint">
          Split a gradient by example, term of the loss and path. Select a card and press its “Why?”.
        </p>
      ) : inquiry.isOutdated.value ? (
        <p class="nbt-hint">
          The tape's numbers have changed since this question.{" "}
          <button type="button" class="nbt-link" onClick={() => inquiry.ask(query)}>
            Ask again
          </button>
        </p>
      ) : error ? (
        <p class="nbt-hint" role="alert">
          {withCode(error)}
        </p>
      ) : (
        <p class="nbt-hint nbt-waiting">Waiting for the kernel to replay the tape…</p>
      )}
      <Questions />
    </div>
  );
}

function withCode(sentence: string) {
  return sentence.split("`").map((part, i) => (i % 2 ? <code key={i}>{part}</code> : part));
}

function Questions() {
  const state = useViewer();
  const inquiry = inquiries.use();
  const { tape } = state;
  const item = state.subject.value?.item;
  const offered: [string, Query | undefined][] = [
    [item?.title ?? "", item && queryOf(state, item)],
    ["all parameters", tape.hasTensors ? {} : undefined],
  ];
  if (!tape.scene.passes) return <p class="nbt-hint">No backward pass is on this tape.</p>;
  if (!offered.some(([, query]) => query)) return null;
  return (
    <p class="nbt-subjects">
      Ask about
      {offered.map(
        ([name, query], i) =>
          query && (
            <button key={i} type="button" class="nbt-action" onClick={() => inquiry.ask(query)}>
              {name}
            </button>
          ),
      )}
    </p>
  );
}

function AnswerView({ answer }: { answer: Answer }) {
  const { precision, tape } = useViewer();
  const { label, index, total, passes, notes } = answer;
  const [first, last] = [(passes[0] ?? 0) + 1, (passes.at(-1) ?? 0) + 1];
  const when =
    passes.length > 1 ? `summed over ${passes.length} backward passes` : `in backward pass ${first}`;
  return (
    <>
      <p class="nbt-why-sentence">
        The gradient of{" "}
        <b>
          {label}
          {index?.length ? `[${index.join(", ")}]` : ""}
        </b>
        {(tape.scene.passes > 1 || last > 1) && <span title={`Passes ${first} to ${last}`}>, {when},</span>}
        {index ? " is " : " has norm "}
        <b>{formatNumber(total, precision)}</b>. <Summary answer={answer} />
      </p>
      {answer.otherPaths && <Equation answer={answer} />}
      {answer.otherPaths && <Paths answer={answer} />}
      {notes.map((note) => (
        <p key={note} class="nbt-hint">
          {withCode(note)}
        </p>
      ))}
      <Examples answer={answer} />
      <Terms answer={answer} />
      {!answer.otherPaths && <Paths answer={answer} />}
      <p class="nbt-flow-key">
        An edge is as wide as its flow: <i data-sign="positive" /> positive <i data-sign="negative" />{" "}
        negative <i data-sign="unknown" /> not measured. Click a share to see its own.
      </p>
    </>
  );
}

function Summary({ answer: { examples, exampleCount = 0, terms, total, otherPaths } }: { answer: Answer }) {
  const { precision } = useViewer();
  const gives = (part: Part | undefined) => {
    if (!part || part.share === null) return undefined;
    if (!Number.isFinite(toReal(part.share))) return ` gives ${formatNumber(part.share, precision)}`;
    const percent = percentOf(part.share, total);
    return percent && ` gives ${percent} of it`;
  };
  const example = exampleCount > 1 ? examples?.[0] : undefined;
  const term = otherPaths ? undefined : terms?.toSorted((a, b) => sizeOf(b.share) - sizeOf(a.share))[0];
  return (
    <>
      {gives(example) && (
        <>
          {example?.name.replace("e", "E")}
          {gives(example)}
          {example?.through && (
            <>
              , through <code>{example.through}</code>
            </>
          )}
          .{" "}
        </>
      )}
      {gives(term) && (
        <>
          The term <code>{term?.name}</code>
          {gives(term)}.
        </>
      )}
    </>
  );
}

/** Such as "16 = 24 − 8". */
function Equation({ answer: { total, paths = [], otherPaths } }: { answer: Answer }) {
  const { precision } = useViewer();
  const { count = 0, share = null } = otherPaths ?? {};
  if (share === null || paths.length < 2) return null;
  const shares = [...paths.flatMap((path) => path.share ?? []), ...(count ? [encoded(share)] : [])];
  return (
    <p class="nbt-path-sum">
      <code>
        {formatNumber(total, precision)} = {formatSum(shares.map((each) => formatNumber(each, precision)))}
      </code>
      <span>the sum over {counted(paths.length + count, "path")}, each a product of local slopes</span>
    </p>
  );
}
