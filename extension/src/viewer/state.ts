import { batch, computed, signal } from "@preact/signals";
import { createContext } from "preact";
import { useContext } from "preact/hooks";
import type { View } from "./graph/camera.ts";
import { type Drawing, layOut } from "./graph/layout.ts";
import { Program } from "./live/Program.ts";
import type { Host, Options } from "./model/host.ts";
import type { Moment } from "./model/moment.ts";
import type { Fold, Node, Scene } from "./model/scene.ts";
import { isFold, Tape } from "./model/tape.ts";
import type { Question } from "./quiz/question.ts";

/** What the source pane and the inspector are about. `op` tells apart the ops of one sealed fold. */
export interface Subject {
  item: Node | Fold;
  op?: number;
}

/** Everything that one viewer remembers. */
export class ViewerState {
  readonly host: Host;
  readonly precision: number;
  readonly program: Program;
  /** A quiz's questions. The timeline stops short of the first that is not yet `answered`. */
  readonly questions: Question[] | undefined;
  readonly answered = signal(0);
  /** The tape and its layout, in one signal. Otherwise a new tape could be drawn with the old layout. */
  readonly drawing;
  readonly position;
  /** Until one is chosen, the tab follows the phase. */
  readonly tab;
  readonly selection = signal<{ id: string; op?: number } | null>(null);
  /** While there is one, the graph dims all but these ops and what lies between them. */
  readonly highlightedOps = signal<ReadonlySet<number> | null>(null);
  readonly visible = signal<View | null>(null);
  readonly playing = signal(false);
  readonly speed = signal(1);
  readonly fullScreen = signal(false);
  /** Why the graph is about to change, or could not. */
  readonly statusMessage = signal("");
  private redraws = 0;
  /** The folds that the user has opened (true) or shut (false). They stay so when a newer scene comes. */
  private readonly userFolds = new Map<string, boolean>();
  private newestScene: Scene;
  private showing: Promise<void> | undefined;

  readonly moment = computed((): Moment => {
    const position = this.position.value;
    return { position, step: this.tape.steps[position - 1] };
  });

  readonly subject = computed((): Subject | undefined => {
    const selection = this.selection.value;
    const selected = selection && this.tape.item(selection.id);
    if (selected) return { item: selected, op: selection.op ?? (isFold(selected) ? undefined : selected.op) };
    const { step } = this.moment.value;
    return step && { item: this.tape.itemOf(step.op), op: step.op };
  });

  constructor(drawing: Drawing, host: Host, options: Options) {
    this.host = host;
    this.precision = options.precision;
    this.newestScene = drawing.tape.scene;
    this.program = new Program(host, this.newestScene.session);
    this.drawing = signal(drawing);
    this.questions = options.quiz;
    this.position = signal(Math.min(options.step ?? this.end, this.furthest));
    this.tab = signal(options.tab);
  }

  get tape(): Tape {
    return this.drawing.value.tape;
  }

  get end(): number {
    return this.tape.steps.length;
  }

  /** How far the timeline may go. */
  get furthest(): number {
    const question = this.questions?.[this.answered.value];
    return question ? question.at - 1 : this.end;
  }

  /** While this is true, nothing may show a gradient that the timeline has not reached. */
  get isQuizzing(): boolean {
    return this.furthest < this.end;
  }

  /** Moves along the timeline, and keeps playing if it was. */
  advanceTo(position: number): void {
    batch(() => {
      this.position.value = Math.max(0, Math.min(position, this.furthest));
      this.selection.value = null;
    });
  }

  goTo(position: number): void {
    this.playing.value = false;
    this.program.runTo(Math.min(position, this.end), this.end);
    this.advanceTo(position);
  }

  /** Past the end of a live tape, this runs the program. */
  stepBy(steps: number): void {
    this.playing.value = false;
    this.playTo(Math.max(0, (this.program.pending?.position ?? this.position.value) + steps));
  }

  playTo(position: number): void {
    if (this.program.isLive) this.program.runTo(position, this.end);
    else if (position >= this.furthest) this.playing.value = false;
    this.advanceTo(position);
  }

  /** A live program runs on, to a breakpoint or to its own end. */
  goToEnd(): void {
    this.goTo(this.end);
    if (this.program.isLive) this.program.command({ do: "resume" });
  }

  togglePlaying(): void {
    const { program, playing } = this;
    const wasMoving = playing.value || program.isRunning;
    if (program.isRunning) program.command({ do: "pause" });
    else if (!wasMoving && !program.isLive && this.position.value === this.furthest) this.advanceTo(0);
    playing.value = !wasMoving;
  }

  select(item: Node | Fold | undefined): void {
    this.selection.value = item ? { id: item.id } : null;
  }

  /** Selects an op, stepping forward to it if the timeline has not got there. */
  selectOp(op: number): void {
    batch(() => {
      this.goTo(Math.max(this.position.value, this.tape.forwardAt[op] ?? 0));
      this.selection.value = { id: this.tape.itemOf(op).id, op };
    });
  }

  /** Shows a newer scene. A viewer that was at the end stays at the end. */
  show(scene: Scene): Promise<void> {
    this.newestScene = scene;
    this.showing ??= this.catchUp().finally(() => {
      this.showing = undefined;
    });
    return this.showing;
  }

  toggleFold(fold: Fold): Promise<void> {
    const open = new Set(this.drawing.value.open);
    if (!open.delete(fold.id)) for (const { id } of [...this.tape.ancestors(fold), fold]) open.add(id);
    if (fold.sealed) this.statusMessage.value = `Asking for the inside of ${fold.title}…`;
    return this.refold(open, fold.id);
  }

  /** Draws the tape with these folds open. The host is asked for any that the scene does not hold. */
  async refold(open: ReadonlySet<string>, changed?: string): Promise<void> {
    await this.showing;
    const before = this.drawing.value.open;
    const { tape } = this;
    const isInScene = [...open].every((id) => before.has(id) || tape.folds.get(id)?.sealed === false);
    return this.redraw(async () => {
      const drawing = await (isInScene
        ? layOut(tape, open, this.precision, changed)
        : this.fetch(open, changed));
      for (const id of [...before, ...drawing.open]) {
        if (before.has(id) !== drawing.open.has(id)) this.userFolds.set(id, drawing.open.has(id));
      }
      return drawing;
    });
  }

  private async fetch(open: ReadonlySet<string>, changed?: string): Promise<Drawing> {
    const scene = await this.host.request("scene", { open: [...open] });
    return layOut(new Tape(scene), new Set(scene.open), this.precision, changed);
  }

  /** Scenes can come faster than they are laid out, and then all but the newest are skipped. */
  private async catchUp(): Promise<void> {
    for (let shown: Scene | undefined; shown !== this.newestScene; ) {
      shown = this.newestScene;
      const { session } = shown;
      if (session && session.revision === this.tape.scene.session?.revision) {
        this.program.report.value = session;
        continue;
      }
      const tape = new Tape(shown);
      const open = new Set(
        [...shown.open, ...this.userFolds.keys()].filter((id) => this.userFolds.get(id) ?? true),
      );
      const op = session && this.program.unfoldsAt(session) ? tape.steps.at(-1)?.op : undefined;
      const item = op === undefined ? undefined : tape.itemOf(op);
      for (const { id } of item ? tape.ancestors(item) : []) open.add(id);
      const isOpSealed = item !== undefined && isFold(item);
      if (isOpSealed) open.add(`op${op}`);
      const isSealed =
        isOpSealed || [...open].some((id) => this.userFolds.has(id) && tape.folds.get(id)?.sealed);
      const withoutFetch = () => layOut(tape, open, this.precision);
      await this.redraw(isSealed ? () => this.fetch(open).catch(withoutFetch) : withoutFetch);
    }
  }

  private async redraw(draw: () => Promise<Drawing>): Promise<void> {
    const redraw = ++this.redraws;
    try {
      const drawing = await draw();
      if (redraw !== this.redraws) return;
      batch(() => {
        const [before, wasAtEnd] = [this.position.value, this.position.value === this.end];
        const report = drawing.tape === this.tape ? undefined : drawing.tape.scene.session;
        const moved = this.program.followDrop(report);
        const wanted =
          this.program.pending?.position ?? (wasAtEnd ? Number.POSITIVE_INFINITY : before - moved);
        this.drawing.value = drawing;
        this.statusMessage.value = "";
        if (drawing.changed || moved || Math.min(wanted, this.end) !== before) this.advanceTo(wanted);
        const shouldStop = report && this.program.update(report, this.end);
        if (shouldStop && this.position.value === this.end) this.playing.value = false;
      });
    } catch (error) {
      if (redraw === this.redraws) this.statusMessage.value = messageOf(error);
    }
  }
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

export const StateContext = createContext<ViewerState | null>(null);

export function useViewer(): ViewerState {
  const state = useContext(StateContext);
  if (!state) throw new Error("A part of the viewer was rendered outside it");
  return state;
}
