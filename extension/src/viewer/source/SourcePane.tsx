import { Fragment } from "preact";
import { useMemo, useRef, useState } from "preact/hooks";
import { Gutter } from "../live/Gutter.tsx";
import type { Excerpt, Fold, Node, Span } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { useReveal } from "../useReveal.ts";
import { baseName, CallStack } from "./CallStack.tsx";
import { type Frame, framesOf, inputNamed, opAt, opOf, ownLevel } from "./locate.ts";
import { sliceTokens, type Token, tokenise } from "./tokens.ts";

const tokenised = new WeakMap<Excerpt, Token[][]>();

function tokensOf(excerpt: Excerpt): Token[][] {
  const tokens = tokenised.get(excerpt) ?? tokenise(excerpt.lines);
  tokenised.set(excerpt, tokens);
  return tokens;
}

export function SourcePane() {
  const state = useViewer();
  const { tape } = state;
  const pane = useRef<HTMLElement>(null);
  const subject = state.subject.value;
  const op = subject && (subject.op ?? opOf(tape, subject.item));
  const frames = op === undefined ? [] : framesOf(tape, op);
  const { level, choose } = useLevel(frames);
  const span = frames[level]?.span ?? null;
  const index = (span ?? (state.end && op === undefined ? framesOf(tape, 0)[0]?.span : null))?.excerpt ?? 0;
  const file = tape.scene.excerpts[index]?.file;
  const excerpts = tape.scene.excerpts.filter((excerpt) => excerpt.file === file);

  useReveal(pane, span, scrollToMark);

  function onClick(event: MouseEvent) {
    const target = event.target as HTMLElement;
    const line = target.closest<HTMLElement>("[data-line]")?.dataset.line;
    if (!line || file === undefined || !getSelection()?.isCollapsed) return;
    const found = opAt(tape, file, [Number(line), Number(target.dataset.column ?? -1)], state.position.value);
    if (found === undefined) return;
    const input = target.dataset.token === "name" && inputNamed(tape, found, target.textContent ?? "");
    if (input && input.at <= state.position.value) state.select(input);
    else state.selectOp(found);
  }

  if (file === undefined) return null;
  const phase = state.selection.value ? undefined : state.moment.value.step?.phase;
  const digits = String(lineAfter(excerpts.at(-1)) - 1).length;
  return (
    // biome-ignore lint/a11y/useKeyWithClickEvents: the Tape tab selects ops by keyboard
    <section
      ref={pane}
      class="nbt-source"
      aria-label="Source"
      // biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls
      tabIndex={0}
      data-phase={phase}
      style={{ "--digits": digits }}
      onClick={onClick}
    >
      {frames.length > 1 ? (
        <CallStack frames={frames} level={level} choose={choose} />
      ) : (
        isNamedFile(file) && <p class="nbt-file">{baseName(file)}</p>
      )}
      {excerpts.map((excerpt, i) => (
        <Fragment key={excerpt.first}>
          {i > 0 && <Gap first={lineAfter(excerpts[i - 1])} last={excerpt.first - 1} />}
          <Lines excerpt={excerpt} span={span} />
        </Fragment>
      ))}
    </section>
  );
}

/**
 * Which frame the pane shows, from 0 for the user's own call. Stepping starts there, and keeps the level that
 * the user chooses. A selected card, or a breakpoint, starts at its own line.
 */
function useLevel(frames: Frame[]): { level: number; choose(level: number): void } {
  const { tape, subject, selection, program } = useViewer();
  const [stepping, setStepping] = useState(0);
  const [chosen, setChosen] = useState<{ item: Node | Fold; level: number }>();
  const deepest = frames.length - 1;
  const item = subject.value?.item;
  if (!item || !(selection.value || program.breakpoints.some(({ hit }) => hit))) {
    const choose = (level: number) => setStepping(level < deepest ? level : Number.POSITIVE_INFINITY);
    return { level: Math.min(stepping, deepest), choose };
  }
  const own = subject.value?.op === undefined ? ownLevel(tape, item, frames) : deepest;
  return {
    level: chosen?.item === item ? Math.min(chosen.level, deepest) : own,
    choose: (level) => setChosen({ item, level }),
  };
}

function lineAfter(excerpt: Excerpt | undefined): number {
  return excerpt ? excerpt.first + excerpt.lines.length : 1;
}

function Gap({ first, last }: { first: number; last: number }) {
  const lines = first === last ? `line ${first}` : `lines ${first}–${last}`;
  return (
    <p class="nbt-gap" title="For whole files, call tape.include_source().">
      {lines} left out
    </p>
  );
}

function Lines({ excerpt, span }: { excerpt: Excerpt; span: Span | null }) {
  return (
    <>
      {tokensOf(excerpt).map((tokens, i) => {
        const line = excerpt.first + i;
        const marked = span && span.start[0] <= line && line <= span.end[0];
        const indent = tokens.find(({ text }) => text.trim())?.column ?? 0;
        const start = !marked ? 0 : line === span.start[0] ? span.start[1] : indent;
        const end = !marked ? 0 : line === span.end[0] ? span.end[1] : Number.POSITIVE_INFINITY;
        return <Line key={line} file={excerpt.file} line={line} tokens={tokens} start={start} end={end} />;
      })}
    </>
  );
}

/** A cell's code is kept under a made-up name, such as "<cell>" or "1234567.py". */
function isNamedFile(file: string): boolean {
  return !/^<|^ipython-input-|(^|[\\/])\d+\.py$/.test(file);
}

/** Scrolls only this pane. `scrollIntoView` would scroll the notebook too. */
function scrollToMark(pane: HTMLElement): void {
  const mark = pane.querySelector("mark");
  if (!mark) return;
  const [outer, inner] = [pane.getBoundingClientRect(), mark.getBoundingClientRect()];
  if (inner.top < outer.top + 32 || inner.bottom > outer.bottom - 8) {
    pane.scrollTop += inner.top - outer.top - outer.height / 2 + inner.height / 2;
  }
}

interface LineProps {
  file: string;
  line: number;
  tokens: Token[];
  start: number;
  end: number;
}

function Line({ file, line, tokens, start, end }: LineProps) {
  return useMemo(() => {
    const spans = (from: number, to: number) =>
      sliceTokens(tokens, from, to).map(({ text, kind, column }) => (
        <span
          key={column}
          data-token={column || text.trim() ? kind || undefined : "indent"}
          data-column={column}
        >
          {text}
          {/^[.([]$/.test(text) && <wbr />}
        </span>
      ));
    const indent = tokens
      .map(({ text }) => text)
      .join("")
      .replaceAll("\t", "    ")
      .search(/\S|$/);
    return (
      <div class="nbt-code" data-line={line} style={{ "--indent": indent }}>
        <Gutter file={file} line={line} />
        {spans(0, start)}
        {end > start && <mark>{spans(start, end)}</mark>}
        {spans(end, Number.POSITIVE_INFINITY)}
      </div>
    );
  }, [file, line, tokens, start, end]);
}
