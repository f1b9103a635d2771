import { batch, computed, signal } from "@preact/signals";
import { perViewer } from "../feature.ts";
import { gradientAt } from "../model/moment.ts";
import type { Fold, Node, Value } from "../model/scene.ts";
import { isFold } from "../model/tape.ts";
import { messageOf, type ViewerState } from "../state.ts";
import type { Outcome } from "../useRequest.ts";
import { experiments } from "../whatif/experiment.ts";
import type { Answer, Part, Query } from "./answer.ts";
import { pathSum } from "./pathSum.ts";

export const TAB = "Why";

export type Section = "examples" | "terms" | "paths";

/** One viewer's question about a gradient. Nothing is worked out until the user asks one. */
export class Inquiry {
  readonly query = signal<Query | undefined>(undefined);
  /** The example, term or path whose flows the graph shows in place of the total's. */
  readonly chosen = signal<{ section: Section; at: number } | undefined>(undefined);
  private readonly state: ViewerState;
  private readonly reply = signal<(Outcome<Answer> & { query: Query; numbers: string }) | undefined>(
    undefined,
  );

  /** Differs whenever the tape's numbers may. Opening a fold brings a new scene, but the same numbers. */
  private readonly numbers = computed(() => {
    const { tape } = this.state;
    return `${experiments.of(this.state).revisions.value.all} ${tape.scene.session?.revision}`;
  });

  /** A reply about other numbers than those on screen is never shown. */
  readonly isOutdated = computed(() => {
    const reply = this.reply.value;
    return reply !== undefined && reply.numbers !== this.numbers.value;
  });

  private readonly fromScene = computed(() => {
    const [query, { tape }] = [this.query.value, this.state];
    const value = query?.module ? undefined : tape.scene.values[query?.value ?? -1];
    const pass = query?.pass ?? (value?.omitted ? undefined : value?.gradients.at(-1)?.pass);
    return value && pass !== undefined ? pathSum(tape, value, pass) : undefined;
  });

  /** Empty while the kernel works. A sum over paths needs none, and takes only the terms from it. */
  readonly outcome = computed((): Outcome<Answer> => {
    const reply = this.isOutdated.value ? undefined : this.reply.value;
    const sum = this.fromScene.value;
    if (!sum) return reply ?? {};
    const same = `${reply?.answer?.passes}` === `${sum.passes}` ? reply?.answer : undefined;
    // With a path for each term, the terms would only repeat the paths.
    const pathCount = (sum.paths?.length ?? 0) + (sum.otherPaths?.count ?? 0);
    const terms = same?.terms?.filter(({ flows }) => flows.some(([, , , flow]) => flow !== 0));
    return {
      answer:
        (terms?.length ?? 0) < pathCount ? { ...sum, terms: same?.terms, termCount: same?.termCount } : sum,
    };
  });

  readonly part = computed((): Part | undefined => {
    const chosen = this.chosen.value;
    return chosen && this.outcome.value.answer?.[chosen.section]?.[chosen.at];
  });

  constructor(state: ViewerState) {
    this.state = state;
  }

  ask(asked: Query): void {
    const [query, numbers] = [{ ...asked }, this.numbers.value];
    batch(() => {
      this.query.value = query;
      this.chosen.value = undefined;
      this.reply.value = { query, numbers };
      this.state.tab.value = TAB;
    });
    const settle = (outcome: Outcome<Answer>) => {
      if (this.query.value === query) this.reply.value = { ...outcome, query, numbers };
    };
    this.state.host.request("why", query).then(
      (answer) => settle({ answer }),
      (error) => settle({ error: messageOf(error) }),
    );
  }

  toggle(section: Section, at: number): void {
    const { value } = this.chosen;
    this.chosen.value = value?.section === section && value.at === at ? undefined : { section, at };
  }
}

export const inquiries = perViewer((state) => new Inquiry(state));

/** About the gradient that the value's card shows, or before the timeline gets there, its newest. */
export function queryFor(state: ViewerState, value: Value): Query {
  const shown = gradientAt(value, state.moment.value)?.gradient;
  const isNewest = shown === value.gradients.at(-1) && !value.omitted;
  return { value: value.index, pass: isNewest ? undefined : shown?.pass };
}

/** About a module's parameters, or else a card's first value that has a gradient. */
export function queryOf(state: ViewerState, item: Node | Fold): Query | undefined {
  const value = item.values.map((index) => state.tape.value(index)).find(hasGradient);
  const query = value && queryFor(state, value);
  const isModule = isFold(item) && item.kind === "module" && state.tape.scene.passes > 0;
  return isModule && item.path ? { ...query, module: { path: item.path, op: item.first } } : query;
}

export function hasGradient({ gradients, omitted }: Value): boolean {
  return gradients.length > 0 || omitted !== undefined;
}
