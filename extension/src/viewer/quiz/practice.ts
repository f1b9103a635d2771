import { batch, computed, signal } from "@preact/signals";
import { exploring } from "../explore/exploring.ts";
import { perViewer } from "../feature.ts";
import { experiments } from "../whatif/experiment.ts";
import { type Mark, mark, meaningOf } from "./marking.ts";

/** Right at once, right after a hint, or revealed. */
export type Outcome = "right" | "hinted" | "shown";

/** The tab to show during a question. It has the inputs of the op that is asked about. */
const TAB = "Value";

export const practice = perViewer((state) => {
  const questions = state.questions ?? [];
  const outcomes = signal<Outcome[]>([]);
  /** What was said of the newest answer to the question on screen, unless it was right. */
  const remark = signal<Exclude<Mark, { verdict: "right" }> | null>(null);
  /** Whether the question on screen is over, and waits for its worked step to be read. */
  const isReviewing = signal(false);
  const index = computed(() => outcomes.value.length - (isReviewing.value ? 1 : 0));
  let firstTry: string | undefined;

  function setOutcomes(all: Outcome[]) {
    outcomes.value = all;
    state.answered.value = all.length;
  }

  /** Goes to just before the next question's step, and selects the op that will take that step. */
  function next() {
    batch(() => {
      isReviewing.value = false;
      remark.value = null;
      firstTry = undefined;
      const question = questions[index.value];
      state.goTo(state.furthest);
      const use = question?.uses.at(-1);
      if (use) state.selectOp(use.op);
      if (question) state.tab.value ??= TAB;
      else if (state.tab.value === TAB) state.tab.value = null;
    });
  }

  function revealAnswer() {
    batch(() => {
      const question = questions[index.value];
      setOutcomes([...outcomes.value, "shown"]);
      isReviewing.value = true;
      if (question && question.at <= state.furthest) state.goTo(question.at);
    });
  }

  return {
    questions,
    outcomes,
    remark,
    isReviewing,
    index,
    next,

    answer(typed: string) {
      const question = questions[index.value];
      if (!question) return;
      const marked = mark(question, typed);
      batch(() => {
        if (marked.verdict === "right") {
          setOutcomes([...outcomes.value, firstTry === undefined ? "right" : "hinted"]);
          return next();
        }
        remark.value = marked;
        if (marked.verdict === "unreadable") return;
        // The same answer again, however it is written, is not a second try.
        firstTry ??= meaningOf(question, typed);
        if (firstTry !== meaningOf(question, typed)) revealAnswer();
      });
    },

    showMe() {
      remark.value = null;
      revealAnswer();
    },

    showAll() {
      setOutcomes(questions.map((_, i) => outcomes.value[i] ?? "shown"));
      next();
    },

    startAgain() {
      const experiment = experiments.of(state);
      if (experiment.changed.value.length) experiment.reset();
      batch(() => {
        exploring.of(state).clearHighlight();
        setOutcomes([]);
        next();
      });
    },
  };
});
