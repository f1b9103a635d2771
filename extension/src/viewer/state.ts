import { batch, computed, signal } from "@preact/signals";
import { createContext } from "preact";
import { useContext } from "preact/hooks";
import { type Drawing, layOut } from "./graph/layout.ts";
import type { Host, Options } from "./model/host.ts";
import type { Moment } from "./model/moment.ts";
import type { Fold, Node, Scene } from "./model/scene.ts";
import { isFold, Tape } from "./model/tape.ts";

/** What the source pane and the inspector are about. `op` tells apart the ops of one sealed fold. */
export interface Subject {
  item: Node | Fold;
  op?: number;
}

/** Everything that one viewer remembers. */
export class ViewerState {
  readonly host: Host;
  readonly precision: number;
  /** The tape and its layout change together, so that neither is ever drawn with the other's past. */
  readonly drawing;
  readonly position;
  /** Until one is chosen, the tab follows the phase. */
  readonly tab;
  readonly selection = signal<{ id: string; op?: number } | null>(null);
  /** While there is one, the graph dims all but these ops and what lies between them. */
  readonly spotlight = signal<ReadonlySet<number> | null>(null);
  readonly playing = signal(false);
  readonly speed = signal(1);
  readonly fullScreen = signal(false);
  /** Why the graph is about to change, or could not. */
  readonly activity = signal("");
  private redraws = 0;

  readonly moment = computed((): Moment => {
    const position = this.position.value;
    return { position, step: this.tape.steps[position - 1] };
  });

  readonly subject = computed((): Subject | undefined => {
    const selection = this.selection.value;
    const selected = selection && this.tape.item(selection.id);
    if (selected) return { item: selected, op: selection.op ?? (isFold(selected) ? undefined : selected.op) };
    const { step } = this.moment.value;
    return step && { item: this.tape.placeOf(step.op), op: step.op };
  });

  constructor(drawing: Drawing, host: Host, options: Options) {
    this.host = host;
    this.precision = options.precision;
    this.drawing = signal(drawing);
    this.position = signal(options.step ?? drawing.tape.steps.length);
    this.tab = signal(options.tab);
  }

  get tape(): Tape {
    return this.drawing.value.tape;
  }

  get end(): number {
    return this.tape.steps.length;
  }

  /** Moves along the timeline, and keeps playing if it was. */
  advanceTo(position: number): void {
    batch(() => {
      this.position.value = Math.max(0, Math.min(position, this.end));
      this.selection.value = null;
    });
  }

  goTo(position: number): void {
    this.playing.value = false;
    this.advanceTo(position);
  }

  togglePlaying(): void {
    if (!this.playing.value && this.position.value === this.end) this.advanceTo(0);
    this.playing.value = !this.playing.value;
  }

  select(item: Node | Fold | undefined): void {
    this.selection.value = item ? { id: item.id } : null;
  }

  /** Selects an op, stepping forward to it if the timeline has not got there. */
  selectOp(op: number): void {
    batch(() => {
      this.goTo(Math.max(this.position.value, this.tape.forwardAt[op] ?? 0));
      this.selection.value = { id: this.tape.placeOf(op).id, op };
    });
  }

  /** Shows a newer scene of the same recording. A viewer that was at the end stays at the end. */
  show(scene: Scene): Promise<void> {
    return this.redraw(async () => layOut(new Tape(scene), new Set(scene.open), this.precision));
  }

  toggleFold(fold: Fold): Promise<void> {
    const { tape } = this;
    const open = new Set(this.drawing.value.open);
    if (!open.delete(fold.id)) for (const { id } of [...tape.ancestors(fold), fold]) open.add(id);
    return this.redraw(async () => {
      if (!fold.sealed) return layOut(tape, open, this.precision, fold.id);
      this.activity.value = `Asking for the inside of ${fold.title}…`;
      const scene = await this.host.request("scene", { open: [...open] });
      return layOut(new Tape(scene), new Set(scene.open), this.precision, fold.id);
    });
  }

  private async redraw(draw: () => Promise<Drawing>): Promise<void> {
    const turn = ++this.redraws;
    try {
      const drawing = await draw();
      if (turn !== this.redraws) return;
      batch(() => {
        const wasAtEnd = this.position.value === this.end;
        this.drawing.value = drawing;
        this.activity.value = "";
        this.advanceTo(wasAtEnd ? this.end : this.position.value);
      });
    } catch (error) {
      if (turn === this.redraws) this.activity.value = messageOf(error);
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
