import { batch, computed, effect, signal, untracked } from "@preact/signals";
import { perViewer } from "../feature.ts";
import { explanationKey } from "../model/explanation.ts";
import { toReal } from "../model/format.ts";
import { gradientAt } from "../model/moment.ts";
import type { Scene, Value } from "../model/scene.ts";
import { Tape } from "../model/tape.ts";
import { messageOf, type ViewerState } from "../state.ts";
import { elementsOf, scaleOf, whyNoWhatIf } from "./leaves.ts";
import type { Changes, LossAndSlopes, PassStart, SceneQuery, WhatIfAnswer } from "./requests.ts";
import { reuseLayout } from "./reuseLayout.ts";

type Job = { changes: Changes } | { rate: number } | { start: PassStart } | "reset" | "explanations";

/** To be quick, a change's scene explains only the steps in view. After this long idle, ask for the rest. */
const IDLE_MS = 400;

/** One viewer's changes to its copy of the tape. It has one request out at a time. */
export class Experiment {
  /** The values that differ from the recording. While there are none, the recording is shown. */
  readonly changed = signal<number[]>([]);
  /** Where the copy's backward pass starts, in words, if that is not the program's own. */
  readonly newPass = signal("");
  readonly lossAndSlopes = signal<LossAndSlopes | undefined>(undefined);
  /** The loss before the steps of descent since the last other change, and after each. */
  readonly losses = signal<number[]>([]);
  readonly refusal = signal("");
  readonly rate = signal(0.1);
  /** The leaf that the tab is about. */
  readonly chosen = signal<number | undefined>(undefined);
  /** Counts all changes, and those made to one value alone. A plot uses them to tell when it is outdated. */
  readonly revisions = signal({ all: 0, byValue: {} as Record<number, number> });
  readonly leaves = computed(() => {
    const { tape } = this.state;
    return whyNoWhatIf(this.state) ? [] : tape.scene.changeable.map((index) => tape.value(index));
  });

  private readonly state: ViewerState;
  private readonly jobs: Job[] = [];
  private readonly scales = new Map<number, number>();
  private readonly outdated = new WeakSet<Scene>();
  private newestScene: Scene | undefined;
  private working = false;
  private generation = 0;
  private layingOut = false;
  private idleTimer: ReturnType<typeof setTimeout> | undefined;

  constructor(state: ViewerState) {
    this.state = state;
    effect(() => {
      // A layout that began before the newest numbers came brings back the old scene. Replace it again.
      if (this.outdated.has(state.tape.scene))
        untracked(() => this.newestScene && this.showScene(this.newestScene));
    });
    effect(() => {
      const id = state.selection.value?.id;
      const [index] = untracked(() => state.tape.nodes.get(id ?? "")?.values ?? []);
      if (this.leaves.peek().some((leaf) => leaf.index === index)) this.chosen.value = index;
    });
  }

  /** How large a value's numbers are. It is never less than at first, or a drag to zero would stick. */
  scaleOf(value: Value): number {
    const now = scaleOf(elementsOf(this.state.tape, value) ?? []);
    const first = this.scales.get(value.index) ?? now;
    this.scales.set(value.index, first);
    return Math.max(first, now);
  }

  set(value: Value, element: number, number: number): void {
    this.scaleOf(value);
    this.chosen.value = value.index;
    const last = this.jobs.at(-1);
    const job = typeof last === "object" && "changes" in last ? last : { changes: {} as Changes };
    job.changes[value.index] = { ...job.changes[value.index], [element]: number };
    if (job !== last) this.add(job);
  }

  descend(): void {
    this.add({ rate: this.rate.value });
  }

  differentiate(start: PassStart): void {
    this.add({ start });
  }

  reset(): void {
    this.jobs.length = 0;
    // If all was refused, as it is with no kernel, there is no copy to drop.
    if (this.working || this.changed.value.length || this.newPass.value) this.add("reset");
    else this.clearChanges();
  }

  /** The host has a new scene, and has dropped this viewer's copy. */
  async startOver(scene: Scene): Promise<void> {
    const { state } = this;
    const generation = ++this.generation;
    this.jobs.length = 0;
    clearTimeout(this.idleTimer);
    const { open } = state.tape.scene;
    const isAlike = scene.rerun && new Tape(scene).steps.length === state.end;
    // The kernel does not know which groups are open here.
    const asking = isAlike && `${scene.open}` !== `${open}`;
    const opened = asking ? await state.host.request("scene", { open }).catch(() => scene) : scene;
    if (generation !== this.generation) return;
    batch(() => {
      this.clearChanges();
      if (scene.rerun) this.showScene(opened);
      else void state.show(opened);
    });
  }

  private add(job: Job): void {
    clearTimeout(this.idleTimer);
    this.jobs.push(job);
    if (!this.working) void this.work();
  }

  private async work(): Promise<void> {
    this.working = true;
    for (let job = this.jobs.shift(); job; job = this.jobs.shift()) {
      const generation = this.generation;
      const show = await this.ask(job).catch((error) => () => {
        if (job !== "explanations") this.refusal.value = messageOf(error);
      });
      if (generation !== this.generation) continue;
      batch(show);
      if (typeof job === "object" && this.changed.value.length && !this.jobs.length)
        this.idleTimer = setTimeout(() => this.add("explanations"), IDLE_MS);
    }
    this.working = false;
  }

  /** Resolves with a function that shows the answer. */
  private async ask(job: Job): Promise<() => void> {
    const { host } = this.state;
    const query = sceneQueryOf(this.state);
    if (typeof job === "string") {
      const scene = await host.request(job === "reset" ? job : "scene", query.scene);
      return () => {
        if (job === "reset") this.clearChanges();
        this.showScene(scene);
      };
    }
    if ("start" in job) {
      const { scene, start, changed } = await host.request("differentiate", { ...query.scene, ...job.start });
      return () => {
        this.clearChanges();
        this.changed.value = changed;
        this.newPass.value = start;
        this.state.tab.value = "Gradient";
        // At the end, the timeline stays there, however many steps the new pass has.
        this.state.goTo(this.state.end);
        this.showScene(scene);
      };
    }
    if ("changes" in job) {
      const answer = await host.request("change", { ...query, ...job });
      return () => this.showAnswer(answer, [], Object.keys(job.changes).map(Number));
    }
    const answer = await host.request("descend", { ...query, ...job });
    const past = this.losses.value.length ? this.losses.value : [answer.before];
    const losses = [...past, answer.standing.loss].flatMap((loss) => (loss === null ? [] : [toReal(loss)]));
    return () => this.showAnswer(answer, losses);
  }

  private showAnswer(
    { scene, changed, standing }: WhatIfAnswer,
    losses: number[],
    byHand: number[] = [],
  ): void {
    this.changed.value = changed;
    this.lossAndSlopes.value = standing;
    this.losses.value = losses;
    this.refusal.value = "";
    this.countRevision(byHand);
    this.showScene(scene);
  }

  private clearChanges(): void {
    this.changed.value = [];
    this.newPass.value = "";
    this.lossAndSlopes.value = undefined;
    this.losses.value = [];
    this.refusal.value = "";
    this.scales.clear();
    this.countRevision([]);
  }

  private countRevision(byHand: number[]): void {
    const { all, byValue } = this.revisions.value;
    const only = byHand.length === 1 ? byHand : [];
    const counts = Object.fromEntries(only.map((index) => [index, (byValue[index] ?? 0) + 1]));
    this.revisions.value = { all: all + 1, byValue: { ...byValue, ...counts } };
  }

  private showScene(scene: Scene): void {
    const { state } = this;
    // Do not reuse the layout while a new one is being computed. Its result would overwrite these numbers.
    const drawing = this.layingOut
      ? undefined
      : reuseLayout(state.drawing.value, new Tape(scene), state.precision);
    this.newestScene = drawing && scene;
    if (drawing) {
      this.outdated.add(state.tape.scene);
      state.drawing.value = drawing;
      return;
    }
    this.layingOut = true;
    void state.show(scene).finally(() => {
      this.layingOut = false;
    });
  }
}

/** Asks for the open folds, and to explain the steps that the Chain rule tab may be showing. */
function sceneQueryOf(state: ViewerState): SceneQuery {
  const { tape } = state;
  const [subject, moment] = [state.subject.value, state.moment.value];
  const index = subject?.item.kind === "op" ? undefined : subject?.item.values[0];
  const arrival = index === undefined ? undefined : gradientAt(tape.value(index), moment)?.arrived.at(-1);
  const steps = [
    tape.steps.findLast(({ op }, i) => op === subject?.op && i < moment.position),
    arrival && tape.steps[arrival.at - 1],
  ].flatMap((step) => (step && (state.tab.value ?? "Chain rule") === "Chain rule" ? [step] : []));
  const keyed = steps.map(({ phase, op, pass }) => [
    explanationKey({ phase, op, pass }),
    { phase, op, pass },
  ]);
  return { scene: { open: tape.scene.open }, steps: Object.fromEntries(keyed) };
}

export const experiments = perViewer((state) => new Experiment(state));
