/**
 * A scalar's gradient as a sum over paths, read from the scene alone, so that it needs no kernel.
 * A local slope is what an op sent to its input, divided by the gradient that the op was given.
 */

import { explanationKey } from "../model/explanation.ts";
import { formatNumber, toReal } from "../model/format.ts";
import type { Gradient, Value } from "../model/scene.ts";
import type { Tape } from "../model/tape.ts";
import { type Answer, type EdgeFlow, encoded, type Path, sizeOf } from "./answer.ts";

const MAX_PATHS = 8;
/** A smaller gradient has lost digits, so a slope divided by it would be wrong. */
const LEAST_NORMAL: Record<string, number> = { float16: 2 ** -14, float64: 2 ** -1022 };
const ROUNDING: Record<string, number> = { float16: 1e-2, bfloat16: 5e-2 };
const SLOPE_IN_LATEX = /^\\upstream\{[^{}]*\} \\cdot \\local\{(-?[\d.]+)(?: \\times 10\^\{(-?\d+)\})?\} = /;

/** All that one op sent to one value. */
interface Use {
  op: number;
  result: Stop;
  sent: number;
  slope: number | null;
}

/** A value between the source and the loss. */
interface Stop {
  value: Value;
  gradient: number;
  seed?: number;
  uses: Use[];
}

/** The rest of a path, as a linked list. It has no `use` at the loss. */
interface Tail {
  product: number | null;
  use?: Use;
  next?: Tail;
}

/** Undefined unless all between the value and the loss are real scalars, and the scene has each op. */
export function pathSum(tape: Tape, source: Value, pass: number): Answer | undefined {
  const stops = stopsFrom(tape, source, pass);
  const first = stops?.[0];
  if (!stops || !first) return undefined;

  const [heaviest, counts] = [new Map<Stop, Tail[]>(), new Map<Stop, number>()];
  for (const stop of stops.toReversed()) {
    const ends: Tail[] = stop.seed === undefined ? [] : [{ product: stop.seed }];
    const onward = stop.uses.flatMap((use) =>
      (heaviest.get(use.result) ?? []).map((next) => ({
        product: times(use.slope, next.product),
        use,
        next,
      })),
    );
    const ranked = [...ends, ...onward].sort((a, b) => sizeOf(b.product) - sizeOf(a.product) || 0);
    heaviest.set(stop, ranked.slice(0, MAX_PATHS));
    counts.set(stop, ends.length + sum(stop.uses.map(({ result }) => counts.get(result) ?? 0)));
  }

  const tails = heaviest.get(first) ?? [];
  const products = tails.map(({ product }) => product);
  const notes = stops.flatMap((stop) => notesOn(stop));
  const isWhole = !stops.some(isAltered) && !products.includes(null);
  const rest = first.gradient - sum(products.map((product) => product ?? 0));
  return {
    label: source.name,
    index: source.shape.map(() => 0),
    passes: [pass],
    total: encoded(first.gradient),
    flows: flowsOf(tape, stops),
    notes,
    paths: tails.map((tail) => pathOf(tape, source, pass, tail)),
    otherPaths: {
      count: (counts.get(first) ?? 0) - tails.length,
      share: isWhole && Number.isFinite(rest) ? rest : null,
    },
  };
}

/** In the order that they were made, which puts each before those that it leads to. */
function stopsFrom(tape: Tape, source: Value, pass: number): Stop[] | undefined {
  const gradientOf = (value: Value) => value.gradients.find((gradient) => gradient.pass === pass);
  const numberAt = (index: number) => {
    const preview = tape.preview(index);
    const only = "numbers" in preview && preview.numbers.length === 1 ? preview.numbers[0] : undefined;
    return only === undefined || Array.isArray(only) ? undefined : toReal(only);
  };
  const stops = new Map<Value, Stop>();
  const stopAt = (value: Value, { total, last }: Gradient) => {
    const gradient = numberAt(total);
    if (gradient === undefined || last > tape.steps.length) return undefined;
    if (!stops.has(value)) stops.set(value, { value, gradient, uses: [] });
    return stops.get(value);
  };
  const own = gradientOf(source);
  if (!own || !stopAt(source, own)) return undefined;

  for (const stop of stops.values()) {
    const { arrivals = [], seeded } = gradientOf(stop.value) ?? {};
    for (const [from, parts] of Map.groupBy(arrivals, (arrival) => arrival.from)) {
      const node = tape.nodes.get(from);
      const results = node?.values.map((index) => tape.value(index)).filter(gradientOf) ?? [];
      const [made, numbers] = [results[0], parts.flatMap(({ glance }) => numberAt(glance) ?? [])];
      const given = made && gradientOf(made);
      const result = made && given && results.length === 1 ? stopAt(made, given) : undefined;
      if (node?.op === undefined || node.values.length < node.outputs || !result) return undefined;
      if (numbers.length < parts.length || result.value.at <= stop.value.at) return undefined;
      const sent = sum(numbers);
      stop.uses.push({
        op: node.op,
        result,
        sent,
        slope: tellsSlopes(result) ? sent / result.gradient : null,
      });
    }
    stop.uses.sort((a, b) => a.op - b.op);
    if (seeded) stop.seed = stop.gradient - sum(stop.uses.map(({ sent }) => sent));
  }
  return [...stops.values()].sort((a, b) => a.value.at - b.value.at);
}

function tellsSlopes({ gradient, value }: Stop): boolean {
  return Number.isFinite(gradient) && Math.abs(gradient) >= (LEAST_NORMAL[value.dtype] ?? 2 ** -126);
}

/** Whether its gradient is not the sum of its contributions. */
function isAltered({ gradient, seed, uses, value }: Stop): boolean {
  const sent = uses.map((use) => use.sent);
  const tolerance = (ROUNDING[value.dtype] ?? 1e-5) * sum(sent.map(Math.abs));
  return seed === undefined && Math.abs(gradient - sum(sent)) > tolerance;
}

function notesOn(stop: Stop): string[] {
  const { value, gradient, uses } = stop;
  if (isAltered(stop)) {
    const [total, expected] = [gradient, sum(uses.map(({ sent }) => sent))].map((n) =>
      formatNumber(encoded(n), 6),
    );
    return [
      `The paths do not add up: a hook, an edit or a use outside the tape made the gradient of ${value.name} ${total}, not ${expected}.`,
    ];
  }
  if (gradient === 0 && uses.some(({ sent }) => sent !== 0))
    return [`The paths through ${value.name} cancel, so together they give 0.`];
  const origin = uses.find(({ sent, result }) => !Number.isFinite(sent) && Number.isFinite(result.gradient));
  if (origin)
    return [`The gradient stops being finite between ${origin.result.value.name} and ${value.name}.`];
  const stopped = gradient === 0 && uses.find(({ slope }) => slope === 0);
  return stopped ? [`The slope of ${stopped.result.value.name} by ${value.name} is 0.`] : [];
}

/** An edge's flow is its value's derivative by the source, times what the edge sent back. */
function flowsOf(tape: Tape, stops: Stop[]): EdgeFlow[] {
  const tangents = new Map<Stop, number | null>();
  return stops.flatMap((stop, i) => {
    const tangent = i ? (tangents.get(stop) ?? null) : 1;
    return stop.uses.map((use) => {
      const [before, added] = [tangents.get(use.result), times(tangent, use.slope)];
      tangents.set(use.result, before === null || added === null ? null : (before ?? 0) + added);
      return edgeFlow(tape, stop.value, use, times(tangent, use.sent));
    });
  });
}

function pathOf(tape: Tape, source: Value, pass: number, first: Tail): Path {
  const { product } = first;
  const path = { name: source.name, share: product === null ? null : encoded(product) };
  const [flows, slopes]: [EdgeFlow[], Path["slopes"]] = [[], []];
  let [tail, value] = [first, source];
  for (; tail.use && tail.next; tail = tail.next) {
    const made = tail.use.result.value;
    flows.push(edgeFlow(tape, value, tail.use, product));
    const number = tail.use.slope ?? slopeInChainRule(tape, value, tail.use.op, pass);
    slopes.push({ of: made.name, by: value.name, number });
    path.name += ` → ${made.name}`;
    value = made;
  }
  return { ...path, flows, slopes, seed: tail.product ?? 1 };
}

/**
 * An op that was given a gradient of 0 sends 0, whatever its slope. The step's chain rule still has the slope,
 * but only to the digits shown, so no share is computed from it.
 */
function slopeInChainRule(tape: Tape, value: Value, op: number, pass: number): number | null {
  const parts = tape.scene.accounts[explanationKey({ phase: "backward", op, pass })]?.parts ?? [];
  const [term, another] = parts.filter(
    (part) => part.value === value.index && part.numbers?.includes("\\local"),
  );
  const found = another ? null : SLOPE_IN_LATEX.exec(term?.numbers?.replace(/\\left\(|\\right\)/g, "") ?? "");
  return found && Number(`${found[1]}e${found[2] ?? 0}`);
}

function edgeFlow(tape: Tape, value: Value, use: Use, flow: number | null): EdgeFlow {
  return [value.index, tape.makerOf(value) ?? null, use.op, flow === null ? null : encoded(flow)];
}

/** An unknown slope times 0 is 0. Had it been infinite, the gradient before it would show that. */
function times(a: number | null, b: number | null): number | null {
  if (a !== null && b !== null) return a * b;
  return a === 0 || b === 0 ? 0 : null;
}

function sum(numbers: number[]): number {
  return numbers.reduce((total, number) => total + number, 0);
}
