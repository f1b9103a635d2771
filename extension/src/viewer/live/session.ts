/** What the viewer and nbtensor/jupyter/live.py tell each other about a live session. */

export interface Breakpoint {
  id: string;
  label: string;
  file: string | null;
  line: number | null;
  /** Whether it is the one for the first NaN or infinity. */
  nonfinite: boolean;
  /** The nodes and folds that it is drawn on. */
  items: string[];
  /** Whether the program is paused after a step that it matched. */
  hit: boolean;
}

export interface Session {
  /** Scenes of one revision differ only in this report. */
  revision: number;
  status: "paused" | "running" | "finished" | "raised" | "closed";
  reason: string;
  /** How many of the program's steps came before those of this scene. Older saved copies lack it. */
  dropped?: number;
  /** How many steps each unfinished pass will have. */
  planned: Record<number, number>;
  /** The values whose data can be replaced now. */
  editable: number[];
  /** The values whose gradients will be edited when a pass delivers them. */
  waiting: number[];
  breakpoints: Breakpoint[];
}

/** An edit of a value's data or, with `pass`, of its gradient. `op` made the value, or last reached it. */
export interface Edit {
  value: number;
  pass: number | null;
  op: number | null;
}

/** `step` runs the program until it has made `to` steps, dropped ones included. */
export type Command = { do: "step"; to: number } | { do: "resume" | "pause" | "close" };

/** A line, an op, the module of a fold's ops, or wherever a NaN or an infinity is made. */
export type BreakpointTarget =
  { file: string; line: number } | { op: number } | { first: number; last: number } | { nonfinite: true };

/** `number` and `index` are as typed. With no index, it changes every element. */
export interface Change {
  value: number;
  of: "data" | "gradient";
  way: "set" | "scale";
  number: string;
  index: string;
}

declare module "../model/scene.ts" {
  interface Scene {
    session?: Session;
    edits?: Edit[];
  }
}

declare module "../model/host.ts" {
  interface Requests {
    command: { request: Command; answer: unknown };
    break: { request: BreakpointTarget; answer: unknown };
    unbreak: { request: { ids: string[] }; answer: unknown };
    /** Whether a backward pass has passed this value's gradient on. */
    "too-late": { request: { value: number }; answer: boolean };
    /** `unreached` is a sentence about the breakpoints on lines that have had no step, or empty. */
    progress: { request: object; answer: { ops: number; passes: number; unreached: string } };
    edit: { request: Change; answer: unknown };
  }
}
