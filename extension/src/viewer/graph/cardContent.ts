/** What is written on a card and how large it is. Neither depends on the step, so layout happens once. */

import { counted, formatNumber, formatShape, previewText } from "../model/format.ts";
import type { Card } from "../model/picture.ts";
import type { Role, Value } from "../model/scene.ts";
import { isFold, type Tape } from "../model/tape.ts";
import { captionsOf } from "./captions.ts";
import { textWidth } from "./text.ts";

export const PADDING = 10;
export const HEADER = 24;
export const ROW = 18;
export const CAPTION = 12;
export const CHEVRON = 13;
export const THUMBNAIL_GAP = 5;
export const TABLE_ROW = 14;
export const CELL_GAP = 7;
export const PARTIAL = " + …";
const MAX_SECTIONS = 3;
/** With more outputs, as from iterating over a tensor, a card shows only the first. */
const MAX_LISTED = 4;
const [MAX_WIDTH, MAX_NAMED_WIDTH] = [164, 220];
const [MAX_ROWS, MAX_COLUMNS] = [4, 3];

/** How the numbers of a tiny tensor are written, in a table for each of `roles`. */
export interface Table {
  rows: number;
  columns: number;
  roles: Role[];
  /** Whether the tables go one above another. Those of several columns do, to keep the card narrow. */
  stacked: boolean;
  /** Of one table. */
  height: number;
}

/** A header, and one value under it. */
export interface Section {
  top: number;
  title: string;
  label: string;
  constants: string;
  value?: Value;
  table?: Table;
}

export interface CardContent {
  width: number;
  height: number;
  /** How far the card behind a fold sticks out. */
  stackOffset: number;
  sections: Section[];
  /** Small lines at the bottom. */
  remarks: string[];
  /** A row for each in a scalar's section, and a thumbnail for each in a tensor's. */
  roles: Role[];
  thumbnailHeight: number;
  shapesOnly: boolean;
  /** Its device, or the transfer that it made, on a tape that has more than the CPU. */
  deviceLabel: string;
}

export function isScalar(value: Value): boolean {
  return value.shape.every((size) => size === 1) && value.shape.length <= 2;
}

/** Whether the value can have such numbers at all. */
export function expects(value: Value, role: Role): boolean {
  if (role === "gradient") return value.requiresGrad || value.gradients.length > 0;
  return role === "data" || value.tangent !== null;
}

/** A vector stands upright, which takes less width. */
function tableOf(value: Value, roles: Role[]): Table | undefined {
  const [rows = 0, columns = 1, ...more] = value.shape;
  if (more.length || !rows || !columns || rows > MAX_ROWS || columns > MAX_COLUMNS) return undefined;
  const expected = roles.filter((role) => expects(value, role));
  return { rows, columns, roles: expected, stacked: columns > 1, height: rows * TABLE_ROW + 4 };
}

/** The height of all of a value's tables. */
export function heightOf({ roles, stacked, height }: Table): number {
  return stacked ? roles.length * (height + THUMBNAIL_GAP) - THUMBNAIL_GAP : height;
}

/** The shape, and which of the in-place writes to its tensor made this value. */
export function footnote(value: Value): string {
  const [length = 0, ...more] = value.shape;
  // Write "3 elements" under a column of numbers. A bare "3" would look like one more of them.
  const isColumn = !more.length && length > 1 && length <= MAX_ROWS;
  const parts = isColumn
    ? [counted(length, "element")]
    : value.shape.length
      ? [formatShape(value.shape)]
      : [];
  return [...parts, ...(value.state > 1 ? [`write ${value.state - 1}`] : [])].join(" · ");
}

export function contentOf(card: Card, tape: Tape, precision: number): CardContent {
  const roles: Role[] = ["data"];
  if (tape.hasTangents) roles.push("tangent");
  if (tape.scene.passes || tape.scene.session) roles.push("gradient");
  const small = Boolean(card.under || card.copy);
  const [thumbnailWidth, thumbnailHeight] = small ? [36, 26] : [50, 40];
  const sections = sectionsOf(card, tape, small);
  const remarks = remarksOf(card, sections.length);

  const { shapesOnly, devices } = tape.scene;
  const showsDevice = devices.length > 1 || (devices[0] !== "cpu" && !shapesOnly);
  const deviceLabel = showsDevice ? (card.item.transfer ?? sections[0]?.value?.device ?? "") : "";

  let height = 0;
  let required = small ? 56 : 80;
  let preferred = Math.max(0, ...remarks.map((remark) => textWidth(remark, "small")));
  for (const section of sections) {
    const { title, label, constants, value } = section;
    section.top = height;
    height += HEADER;
    const chevron = isFold(card.item) ? CHEVRON : 0;
    const titled = chevron + textWidth(title, "title");
    const labelled = titled + (label ? 10 + textWidth(label, "label") : 0);
    preferred = Math.max(preferred, chevron && labelled > MAX_WIDTH ? titled : labelled);
    if (!value) continue;
    const details = textWidth(`${footnote(value)}  ${constants}`.trim(), "small");
    if (shapesOnly) {
      height += 2 * ROW;
      required = Math.max(required, textWidth(formatShape(value.shape), "number"));
    } else if (isScalar(value)) {
      height += roles.length * ROW;
      const { data, gradient } = numberWidths(value, tape, precision);
      required = Math.max(required, data, gradient + 17);
      preferred = Math.max(preferred, data + Math.min(details, 80) + 8);
    } else {
      const table = tableOf(value, roles);
      section.table = table;
      const sideBySide = table?.stacked ? 1 : (table?.roles ?? roles).length;
      const each = table ? table.columns * cellWidth(value, tape, precision) : thumbnailWidth;
      height += (table ? heightOf(table) : thumbnailHeight) + ROW;
      height += Object.values(captionsOf(value, tape)).filter(Boolean).length * CAPTION;
      required = Math.max(required, sideBySide * (each + THUMBNAIL_GAP) - THUMBNAIL_GAP);
      preferred = Math.max(preferred, Math.min(details + 6, 130));
    }
  }
  // A name may make its card wider than an expression may, since a name that is cut short is useless.
  const isName = isFold(card.item) || /^[\w.]+$/.test(card.item.title);
  const width =
    Math.ceil(Math.max(required, Math.min(preferred, isName ? MAX_NAMED_WIDTH : MAX_WIDTH))) + 2 * PADDING;
  height += remarks.length * ROW + 5;
  const stackOffset = isFold(card.item) ? 5 : 0;
  return { width, height, stackOffset, sections, remarks, roles, thumbnailHeight, shapesOnly, deviceLabel };
}

function sectionsOf({ item }: Card, tape: Tape, small: boolean): Section[] {
  const [first, ...others] = item.values.map((index) => tape.value(index));
  // Buffers are left to the inspector. Batch norm's running statistics would take more room than its result.
  const extra = others
    .filter(({ kind }) => kind !== "buffer")
    .slice(0, others.length > MAX_LISTED ? 0 : MAX_SECTIONS - 1);
  const label = isFold(item)
    ? item.count || (item.turn && item.kind !== "range")
      ? ""
      : item.type
    : small
      ? ""
      : item.label;
  const constants = isFold(item)
    ? first && !item.title.startsWith("ops ")
      ? opCount(item)
      : ""
    : item.constants;
  return [
    {
      top: 0,
      title: item.title,
      label: item.title === label || item.title.startsWith(`${label}.`) ? "" : label,
      constants,
      value: first,
    },
    ...extra.map((value) => ({ top: 0, title: value.name, label: "", constants: "", value })),
  ];
}

function opCount({ first, last }: { first: number; last: number }): string {
  return counted(last - first + 1, "op");
}

function remarksOf({ item }: Card, drawn: number): string[] {
  const remarks: string[] = [];
  if (isFold(item)) {
    if (!item.values.length) remarks.push(opCount(item));
  } else {
    if (item.outputs > drawn) remarks.push(`and ${counted(item.outputs - drawn, "more output")}`);
    if (item.undrawn) remarks.push(`${counted(item.undrawn, "input")} not drawn`);
  }
  if (item.failure && !item.values.length) {
    remarks.push(item.failure.error.split(":")[0] ?? "");
    if (item.failure.shapes.length) remarks.push(item.failure.shapes.map((shape) => `(${shape})`).join(", "));
  }
  return remarks;
}

/** Room for any number that the value's tables will show. */
function cellWidth({ data, tangent, gradients }: Value, tape: Tape, precision: number): number {
  const sums = gradients.flatMap(({ total, arrivals }) => [total, ...arrivals.map(({ sum }) => sum)]);
  const numbers = [data, ...(tangent ? [tangent.glance] : []), ...sums].flatMap((index) => {
    const preview = tape.preview(index);
    return "numbers" in preview ? preview.numbers : [];
  });
  const widths = numbers.map((number) => textWidth(formatNumber(number, precision), "cell"));
  return widths.reduce((most, width) => Math.max(most, width), 0) + CELL_GAP;
}

function numberWidths(value: Value, tape: Tape, precision: number) {
  const width = (preview: number, suffix = "") =>
    textWidth((previewText(tape.preview(preview), precision) ?? "…") + suffix, "number");
  const derivatives = value.gradients.flatMap(({ total, arrivals, last }) => [
    width(total),
    ...arrivals.filter(({ at }) => at < last).map(({ sum }) => width(sum, PARTIAL)),
  ]);
  return {
    data: width(value.data),
    gradient: Math.max(value.tangent ? width(value.tangent.glance) : 0, ...derivatives),
  };
}
