import { useRef, useState } from "preact/hooks";
import { formatShape, previewText } from "../model/format.ts";
import { gradientAt } from "../model/moment.ts";
import { isFold } from "../model/tape.ts";
import { useViewer } from "../state.ts";
import { useReveal } from "../useReveal.ts";

/** As in inspector.css. Only the rows near the view exist, since a tape may have 100,000. */
const ROW_HEIGHT = 24;
const ROWS = 60;

export function TapeTab() {
  const state = useViewer();
  const list = useRef<HTMLDivElement>(null);
  const [scrolled, setScrolled] = useState(0);
  const count = state.tape.scene.opSites.length;
  const current = state.subject.value?.op;

  useReveal(list, current, (element) => {
    const top = (current ?? 0) * ROW_HEIGHT;
    if (top < element.scrollTop || top + ROW_HEIGHT > element.scrollTop + element.clientHeight) {
      element.scrollTop = top - element.clientHeight / 2;
    }
    setScrolled(element.scrollTop);
  });

  const first = Math.max(0, Math.min(Math.floor(scrolled / ROW_HEIGHT) - ROWS / 3, count - ROWS));
  const ops = Array.from({ length: Math.min(ROWS, count) }, (_, i) => first + i);
  return (
    <div ref={list} class="nbt-tape" onScroll={(event) => setScrolled(event.currentTarget.scrollTop)}>
      <div
        role="listbox"
        aria-label="Ops"
        style={{
          height: `${count * ROW_HEIGHT}px`,
          paddingTop: `${first * ROW_HEIGHT}px`,
          "--digits": String(count).length,
        }}
      >
        {ops.map((op) => (
          <Row key={op} op={op} current={op === current} tabbable={op === (current ?? 0)} />
        ))}
      </div>
    </div>
  );
}

/** A result that the user's code never held is named after its call, as in "relu(…)", and is no variable. */
function statement(name: string, expression: string): string {
  const isAssigned = name && expression && name !== expression && !name.includes("(…)");
  return isAssigned ? `${name} = ${expression}` : name || expression;
}

function Row({ op, current, tabbable }: { op: number; current: boolean; tabbable: boolean }) {
  const state = useViewer();
  const { tape, precision } = state;
  const moment = state.moment.value;
  const site = tape.site(op);
  const item = tape.itemOf(op);
  const node = isFold(item) ? undefined : item;
  const reached = (tape.forwardAt[op] ?? 0) <= moment.position;
  const value = reached && node?.values[0] !== undefined ? tape.value(node.values[0]) : undefined;
  const soFar = value && gradientAt(value, moment);
  const gradient =
    soFar?.preview === undefined ? "" : (previewText(tape.preview(soFar.preview), precision) ?? "");
  const name = node?.values[0] === undefined ? "" : tape.value(node.values[0]).name;

  function onKeyDown(event: KeyboardEvent) {
    const row = event.currentTarget as HTMLElement;
    const next = { ArrowUp: row.previousElementSibling, ArrowDown: row.nextElementSibling }[event.key];
    if (!(next instanceof HTMLElement)) return;
    event.preventDefault();
    next.focus();
    next.click();
  }

  return (
    <div
      class="nbt-row"
      role="option"
      aria-selected={current}
      data-reached={reached}
      tabIndex={tabbable ? 0 : -1}
      onClick={() => state.selectOp(op)}
      onKeyDown={onKeyDown}
    >
      <span class="nbt-row-index">{op + 1}</span>
      <b>{site.name}</b>
      <code>{statement(name, site.expression) || node?.title}</code>
      <code data-role="data">
        {value ? (previewText(tape.preview(value.data), precision) ?? formatShape(value.shape)) : ""}
        {reached && node?.failure && !value && "failed"}
      </code>
      <code data-role="gradient">{soFar && `∇ ${gradient}${soFar.complete ? "" : " + …"}`}</code>
    </div>
  );
}
