import { signal } from "@preact/signals";
import type { Host } from "../model/host.ts";
import type { Fold, Node } from "../model/scene.ts";
import { isFold } from "../model/tape.ts";
import type { Breakpoint, BreakpointTarget, Command, Session } from "./session.ts";

/** The program behind a live session's viewer. Other tapes have none, and are never live. */
export class Program {
  readonly report;
  /** Why the kernel turned down the last command. */
  readonly refusal = signal("");
  /** The value whose Edit button was pressed, until its box has taken the focus. */
  readonly toEdit = signal<number | undefined>(undefined);
  /** While requested steps have yet to arrive: how many the tape will have, and the position to show then. */
  pending: { steps: number; position: number } | undefined;
  /** Whether a run has been stopped, by a breakpoint or by Pause. */
  private wasStopped = false;
  private readonly host: Host;

  constructor(host: Host, report: Session | undefined) {
    this.host = host;
    this.report = signal(report);
  }

  get isRunning(): boolean {
    return this.report.value?.status === "running";
  }

  /** Whether the tape can still grow. */
  get isLive(): boolean {
    return this.isRunning || this.report.value?.status === "paused";
  }

  get breakpoints(): Breakpoint[] {
    return this.isLive ? (this.report.value?.breakpoints ?? []) : [];
  }

  private get dropped(): number {
    return this.report.value?.dropped ?? 0;
  }

  /** Whether to unfold the step of this report. A program that is only ever stepped keeps its groups shut. */
  unfoldsAt(report: Session): boolean {
    this.wasStopped ||= report.breakpoints.some(({ hit }) => hit);
    return this.wasStopped && report.status === "paused";
  }

  /** Counts `pending` from the start of the tape that came with this report. Returns how far that moved. */
  followDrop(report: Session | undefined): number {
    const moved = report ? (report.dropped ?? 0) - this.dropped : 0;
    const { pending } = this;
    if (pending && moved) this.pending = { steps: pending.steps - moved, position: pending.position - moved };
    return moved;
  }

  /** Runs the program as far as it takes to show `position`. */
  runTo(position: number, end: number): void {
    const steps = this.pending?.steps ?? end;
    if (position > steps && this.isRunning && !this.pending) this.command({ do: "pause" });
    else if (position > steps || this.pending) {
      if (position > steps) this.command({ do: "step", to: position + this.dropped });
      this.pending = { steps: Math.max(steps, position), position };
    }
  }

  /** Takes the report that came with a tape of `end` steps. Returns whether playing should stop there. */
  update(report: Session, end: number): boolean {
    this.report.value = report;
    if (!this.isLive || end >= (this.pending?.steps ?? 0)) this.pending = undefined;
    return !this.isLive || report.breakpoints.some(({ hit }) => hit);
  }

  command(command: Command): void {
    this.pending = undefined;
    this.wasStopped ||= command.do === "pause";
    this.ask(this.host.request("command", command));
  }

  /** Removes these breakpoints or, if there are none, sets one. */
  toggle(present: Breakpoint[], target?: BreakpointTarget): void {
    if (present.length) this.ask(this.host.request("unbreak", { ids: present.map(({ id }) => id) }));
    else if (target) this.ask(this.host.request("break", target));
  }

  breakpointsAt(item: Node | Fold): Breakpoint[] {
    return this.breakpoints.filter(({ items }) => items.includes(item.id));
  }

  private ask(request: Promise<unknown>): void {
    this.refusal.value = "";
    request.catch((error) => {
      this.pending = undefined;
      this.refusal.value = reasonOf(error);
    });
  }
}

/** The breakpoint that a node or fold can take. */
export function targetOf(item: Node | Fold): BreakpointTarget | undefined {
  if (isFold(item)) return item.kind === "module" ? { first: item.first, last: item.last } : undefined;
  return item.op === undefined ? undefined : { op: item.op };
}

/** The kernel's message, without the name of its exception. */
export function reasonOf(error: unknown): string {
  return String(error).replace(/^(\w*Error: )+/, "");
}
