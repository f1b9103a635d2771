import { useId, useLayoutEffect, useRef } from "preact/hooks";
import { Equation } from "../chain/Maths.tsx";
import { Sentence } from "../live/Sentence.tsx";
import { useViewer } from "../state.ts";
import { Needs } from "./Needs.tsx";
import { type Outcome, practice } from "./practice.ts";
import { code, type Question, statement, where } from "./question.ts";

const TALLIES: Record<Outcome, string> = {
  right: "right first time",
  hinted: "after a hint",
  shown: "shown",
};

export function QuizBar() {
  const state = useViewer();
  const { questions, outcomes, index } = practice.use();
  const bar = useRef<HTMLElement>(null);
  const question = questions[index.value];
  const progress = `${index.value} ${outcomes.value.length}`;
  const focusedFor = useRef(progress);

  // Take the focus only after the student acts. Taking it when the quiz appears would interrupt typing.
  useLayoutEffect(() => {
    if (focusedFor.current !== progress)
      bar.current?.querySelector<HTMLElement>("input, [tabindex]")?.focus();
    focusedFor.current = progress;
  }, [progress]);

  if (!state.questions) return null;
  if (!questions.length) return <p class="nbt-notice">This tape has no gradient to predict.</p>;
  return (
    <section ref={bar} class="nbt-quiz" aria-label="Practice">
      <div class="nbt-quiz-progress">
        <span>
          {question ? `Question ${index.value + 1} of ${questions.length}` : "Finished"}
          {question && state.tape.scene.passes > 1 && ` · pass ${question.pass + 1}`}
        </span>
        <div aria-hidden="true">
          {questions.map((_, i) => (
            <i key={i} data-outcome={outcomes.value[i] ?? (i === index.value ? "asked" : undefined)} />
          ))}
        </div>
      </div>
      {question ? <QuestionForm question={question} /> : <Result />}
      <div class="nbt-quiz-feedback" aria-live="polite">
        <Feedback />
      </div>
    </section>
  );
}

function QuestionForm({ question }: { question: Question }) {
  const { precision } = useViewer();
  const { isReviewing, remark, answer, next, showMe, showAll } = practice.use();
  const field = useRef<HTMLInputElement>(null);
  const id = useId();
  const isShape = question.answer === null;
  const isOver = isReviewing.value;
  const said = remark.value?.verdict;

  useLayoutEffect(() => {
    if (field.current) field.current.value = "";
  }, [question]);

  function submit() {
    if (isReviewing.value) return next();
    answer(field.current?.value ?? "");
    field.current?.focus();
    field.current?.select();
  }

  return (
    <>
      {/* Not a form, which a course page's sandboxed frame would refuse to submit. */}
      <div class="nbt-quiz-question">
        <label for={id}>
          {isShape ? "What is the shape of " : "What is "}
          <b>{question.gradient}</b>?
        </label>
        <input
          ref={field}
          id={id}
          type="text"
          placeholder={isOver ? "" : isShape ? "a shape" : "a number"}
          autocomplete="off"
          spellcheck={false}
          maxLength={120}
          readOnly={isOver}
          onKeyDown={({ key, shiftKey, ctrlKey, repeat, isComposing }) => {
            if (key === "Enter" && !(shiftKey || ctrlKey || repeat || isComposing)) submit();
          }}
        />
        <button type="button" class="nbt-action nbt-quiz-submit" title="Enter" onClick={submit}>
          {isOver ? "Next" : "Check"}
        </button>
        {!isOver && (
          <button type="button" class="nbt-action" onClick={showMe}>
            Show me
          </button>
        )}
        <button type="button" class="nbt-link" title="End the quiz" onClick={showAll}>
          Show all
        </button>
      </div>
      {!isOver && (
        <p class="nbt-hint">
          <Sentence text={contextOf(question, precision)} />
        </p>
      )}
      <Needs
        needs={question.needs ?? []}
        marksUsed={isOver || (said !== undefined && said !== "unreadable")}
      />
    </>
  );
}

function contextOf({ name, uses, given }: Question, precision: number): string {
  const use = uses.at(-1);
  if (!use) return `The backward pass starts at ${code(name)}.`;
  const seeds = given.map((seed) => ` The pass is given that ${statement(seed, precision)}.`);
  return `The next step goes back through ${where(use)}.${seeds.join("")}`;
}

/** The hint for the question on screen, or else the working of the one just done. */
function Feedback() {
  const { precision } = useViewer();
  const { questions, outcomes, remark, isReviewing } = practice.use();
  const said = remark.value;
  const last = questions[outcomes.value.length - 1];
  const wasRight = outcomes.value.at(-1) !== "shown";
  if (said && !isReviewing.value) {
    return (
      <p data-verdict={said.verdict}>
        {said.verdict !== "unreadable" && <b>Not quite. </b>}
        <Sentence text={said.hint} />
      </p>
    );
  }
  if (!last || !(wasRight || isReviewing.value)) return null;

  const { worked, name, answer, useCount, element } = last;
  const because =
    answer === null ? `, as ${name} has` : useCount ? "" : `: ${name} changes exactly as fast as itself`;
  return (
    <div data-verdict={wasRight ? "right" : "shown"}>
      <p>
        {(wasRight || said) && <b>{wasRight ? "Right. " : "Not quite. "}</b>}
        {said?.verdict === "slip" && <Sentence text={`${said.hint} `} />}
        {statement(last, precision)}
        {because}.
      </p>
      {(wasRight && !element ? worked.slice(-1) : worked).map(
        ({ rule = "", numbers = "", where = [], text }, i) => (
          <div key={i} class="nbt-part" data-phase="backward">
            <Equation {...{ rule, numbers, where }} />
            {!wasRight && <p>{text}</p>}
          </div>
        ),
      )}
    </div>
  );
}

function Result() {
  const { outcomes, startAgain } = practice.use();
  const counts = Map.groupBy(outcomes.value, (outcome) => outcome);
  const count = (outcome: Outcome) => counts.get(outcome)?.length ?? 0;
  const others = (["hinted", "shown"] as const)
    .filter(count)
    .map((kind) => `${count(kind)} ${TALLIES[kind]}`);
  return (
    <div class="nbt-quiz-question">
      <p tabIndex={-1}>
        {[`${count("right")} of ${outcomes.value.length} ${TALLIES.right}`, ...others].join(", ")}.
      </p>
      <button type="button" class="nbt-action" onClick={startAgain}>
        Start again
      </button>
    </div>
  );
}
