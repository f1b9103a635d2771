import { batch, computed, effect, signal, untracked } from "@preact/signals";
import { perViewer } from "../feature.ts";
import { accountKey } from "../model/account.ts";
import { toReal } from "../model/format.ts";
import { gradientAt } from "../model/moment.ts";
import type { Scene, Value } from "../model/scene.ts";
import { Tape } from "../model/tape.ts";
import { messageOf, type ViewerState } from "../state.ts";
import { elementsOf, scaleOf, whyNot } from "./leaves.ts";
import { refill } from "./refill.ts";
import type { Changes, Copy, Sight, Standing } from "./requests.ts";

type Job = { changes: Changes } | { rate: number } | "reset" | "accounts";

/** After this long without a change, the scene gets back the accounts that haste left out. */
const REST_MS = 400;

/** One viewer's changes to its copy of the tape. It has one request out at a time. */
export class Experiment {
  /** The values that differ from the recording. While there are none, the recording is shown. */
  readonly changed = signal<number[]>([]);
  readonly standing = signal<Standing | undefined>(undefined);
  /** The loss before the steps of descent since the last other change, and after each. */
  readonly losses = signal<number[]>([]);
  readonly refusal = signal("");
  readonly rate = signal(0.1);
  /** The leaf that the tab is about. */
  readonly chosen = signal<number | undefined>(undefined);
  /** Counts the changes to everything, and those to each value by hand. */
  readonly revisions = signal({ all: 0, byValue: {} as Record<number, number> });
  readonly leaves = computed(() => {
    const { tape } = this.state;
    return whyNot(this.state) ? [] : tape.scene.changeable.map((index) => tape.value(index));
  });

  private readonly state: ViewerState;
  private readonly jobs: Job[] = [];
  private readonly scales = new Map<number, number>();
  private readonly outdated = new WeakSet<Scene>();
  private newest: Scene | undefined;
  private working = false;
  private starts = 0;
  private layingOut = false;
  private rest: ReturnType<typeof setTimeout> | undefined;

  constructor(state: ViewerState) {
    this.state = state;
    effect(() => {
      // A fold that was being laid out as new numbers came has brought the old ones back.
      if (this.outdated.has(state.tape.scene)) untracked(() => this.newest && this.put(this.newest));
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

  reset(): void {
    this.jobs.length = 0;
    this.add("reset");
  }

  /** The host has a new scene, and has dropped this viewer's copy. */
  async startOver(scene: Scene): Promise<void> {
    const { state } = this;
    const start = ++this.starts;
    this.jobs.length = 0;
    clearTimeout(this.rest);
    const { open } = state.tape.scene;
    const isAlike = scene.rerun && new Tape(scene).steps.length === state.end;
    // The kernel does not know which groups are open here.
    const asking = isAlike && `${scene.open}` !== `${open}`;
    const opened = asking ? await state.host.request("scene", { open }).catch(() => scene) : scene;
    if (start !== this.starts) return;
    batch(() => {
      this.forget();
      if (scene.rerun) this.put(opened);
      else void state.show(opened);
    });
  }

  private add(job: Job): void {
    clearTimeout(this.rest);
    this.jobs.push(job);
    if (!this.working) void this.work();
  }

  private async work(): Promise<void> {
    this.working = true;
    for (let job = this.jobs.shift(); job; job = this.jobs.shift()) {
      const start = this.starts;
      const show = await this.ask(job).catch((error) => () => {
        if (job !== "accounts") this.refusal.value = messageOf(error);
      });
      if (start !== this.starts) continue;
      batch(show);
      if (typeof job === "object" && this.changed.value.length && !this.jobs.length)
        this.rest = setTimeout(() => this.add("accounts"), REST_MS);
    }
    this.working = false;
  }

  /** Resolves with a function that shows the answer. */
  private async ask(job: Job): Promise<() => void> {
    const { host } = this.state;
    const sight = sightOf(this.state);
    if (typeof job === "string") {
      const scene = await host.request(job === "reset" ? job : "scene", sight.scene);
      return () => {
        if (job === "reset") this.forget();
        this.put(scene);
      };
    }
    if ("changes" in job) {
      const copy = await host.request("change", { ...sight, ...job });
      return () => this.adopt(copy, [], Object.keys(job.changes).map(Number));
    }
    const copy = await host.request("descend", { ...sight, ...job });
    const past = this.losses.value.length ? this.losses.value : [copy.before];
    const losses = [...past, copy.standing.loss].flatMap((loss) => (loss === null ? [] : [toReal(loss)]));
    return () => this.adopt(copy, losses);
  }

  private adopt({ scene, changed, standing }: Copy, losses: number[], byHand: number[] = []): void {
    this.changed.value = changed;
    this.standing.value = standing;
    this.losses.value = losses;
    this.refusal.value = "";
    this.revise(byHand);
    this.put(scene);
  }

  private forget(): void {
    this.changed.value = [];
    this.standing.value = undefined;
    this.losses.value = [];
    this.refusal.value = "";
    this.scales.clear();
    this.revise([]);
  }

  private revise(byHand: number[]): void {
    const { all, byValue } = this.revisions.value;
    const only = byHand.length === 1 ? byHand : [];
    const counts = Object.fromEntries(only.map((index) => [index, (byValue[index] ?? 0) + 1]));
    this.revisions.value = { all: all + 1, byValue: { ...byValue, ...counts } };
  }

  private put(scene: Scene): void {
    const { state } = this;
    // A layout on its way would land on top of these numbers.
    const drawing = this.layingOut
      ? undefined
      : refill(state.drawing.value, new Tape(scene), state.precision);
    this.newest = drawing && scene;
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

/** The steps that the Chain rule tab may be explaining: the subject's last, or a leaf's last arrival. */
function sightOf(state: ViewerState): Sight {
  const { tape } = state;
  const [subject, moment] = [state.subject.value, state.moment.value];
  const index = subject?.item.kind === "op" ? undefined : subject?.item.values[0];
  const arrival = index === undefined ? undefined : gradientAt(tape.value(index), moment)?.arrived.at(-1);
  const steps = [
    tape.steps.findLast(({ op }, i) => op === subject?.op && i < moment.position),
    arrival && tape.steps[arrival.at - 1],
  ].flatMap((step) => (step && (state.tab.value ?? "Chain rule") === "Chain rule" ? [step] : []));
  const keyed = steps.map(({ phase, op, pass }) => [accountKey({ phase, op, pass }), { phase, op, pass }]);
  return { scene: { open: tape.scene.open }, steps: Object.fromEntries(keyed) };
}

export const experiments = perViewer((state) => new Experiment(state));
