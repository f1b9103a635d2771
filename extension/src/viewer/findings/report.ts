import { batch, computed, signal } from "@preact/signals";
import { perViewer } from "../feature.ts";
import type { Scene } from "../model/scene.ts";
import { isFold } from "../model/tape.ts";
import { messageOf } from "../state.ts";

export const TAB = "Findings";

/** `message` and `fix` have code in backticks. */
export interface Finding {
  kind: string;
  message: string;
  fix: string;
  step: number;
  op: number | null;
  /** The ops from cause to symptom. */
  path: [first: number, last: number][];
}

/** From nbtensor/view/findings.py. */
export interface Report {
  /** The first few of `count`, root cause first. */
  found: Finding[];
  count: number;
  /** A sentence for each diagnosis that could not read the tape, or that was not made. */
  failures: string[];
  /** The functions with a custom backward, whether they can be checked, and whether they have been. */
  customs: string[];
  checkable: boolean;
  checked: boolean;
}

declare module "../model/scene.ts" {
  interface Scene {
    /** A large tape's comes on request. */
    findings: Report | null;
  }
}

declare module "../model/host.ts" {
  interface Requests {
    findings: { request: object; answer: Report };
    "check-custom-gradients": { request: object; answer: Report };
  }
}

export const diagnosis = perViewer((state) => {
  const outcome = signal<{ scene: Scene; report?: Report; error?: string } | null>(null);
  const current = computed(() => (outcome.value?.scene === state.tape.scene ? outcome.value : null));
  const report = computed(() => current.value?.report ?? state.tape.scene.findings);
  const shown = signal<{ message: string; ops: ReadonlySet<number> } | null>(null);
  const waiting = signal(0);

  return {
    report,
    waiting,
    error: computed(() => current.value?.error),

    async ask(kind: "findings" | "check-custom-gradients") {
      const { scene } = state.tape;
      const before = current.value;
      waiting.value++;
      const result = await state.host.request(kind, {}).then(
        (report) => ({ report, error: undefined }),
        (error) => ({ error: messageOf(error) }),
      );
      batch(() => {
        waiting.value--;
        if (scene === state.tape.scene) outcome.value = { ...before, ...result, scene };
      });
    },

    /** Whether this finding's ops are still highlighted. A click on the graph may have cleared them. */
    isShown: ({ message }: Finding) =>
      shown.value?.message === message && shown.value.ops === state.highlightedOps.value,

    show({ message, step, op: cause, path }: Finding) {
      const ops = new Set<number>();
      for (const [first, last] of path) for (let op = first; op <= last; op++) ops.add(op);
      batch(() => {
        state.tab.value = TAB;
        state.goTo(step);
        state.highlightedOps.value = ops;
        shown.value = { message, ops };
      });
      const { tape, open } = state.drawing.value;
      if (cause === null || tape.steps[step - 1]?.op !== cause) return;
      const item = tape.itemOf(cause);
      if (isFold(item) || tape.ancestors(item).some(({ id }) => !open.has(id))) {
        state.refold(new Set([...open, `op${cause}`]));
      }
    },
  };
});
