import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Row } from "../model/explanation.ts";
import { useViewer } from "../state.ts";
import { type Outcome, useRequest } from "../useRequest.ts";
import { linked, type Pointed } from "./links.ts";
import { PanelView } from "./PanelView.tsx";
import { breakLines, cellSizes, signWidth, splitSign } from "./sizes.ts";

/** A new row starts with the last one's width. That is usually right, which saves a second render. */
let lastWidth = 560;

/** The same row with the number of every cell, once it has been asked for. */
export type ExactRow = Outcome<Row> & { ask: () => void };

interface Props {
  row: Row;
  op: number;
  exact?: ExactRow;
  /** Told which element of the last panel the pointer is on. */
  onResult: (element: number | undefined) => void;
}

/** A picture of tensors. Pointing at an element marks those that belong with it. */
export function RowView({ row, op, exact, onResult }: Props) {
  const { precision } = useViewer();
  const element = useRef<HTMLDivElement>(null);
  const [width, setWidth] = useState(lastWidth);
  const [pointed, setPointed] = useState<Pointed>();
  const dependencies = useRequest("dependencies", pointed && { op }).answer;

  useLayoutEffect(() => {
    const observer = new ResizeObserver(([entry]) => {
      lastWidth = entry?.contentRect.width || lastWidth;
      setWidth(lastWidth);
    });
    if (element.current) observer.observe(element.current);
    return () => observer.disconnect();
  }, []);

  const numbersOf = (item: Row[number] | undefined) =>
    typeof item === "object" && "numbers" in item.glance ? item.glance.numbers : undefined;
  const cells = cellSizes(row, width, precision);

  function point(at: number, cell: number | undefined) {
    setPointed(cell === undefined ? undefined : { at, element: cell });
    if (row.some((other) => typeof other === "object" && "cells" in other.glance)) exact?.ask();
    if (at === row.length - 1) onResult(cell);
  }

  function itemAt(at: number) {
    const [item, cell] = [row[at], cells[at]];
    if (typeof item === "string")
      return (
        <span key={at} class="nbt-sign" style={{ minWidth: `${signWidth(item)}px` }}>
          {splitSign(item)[0]}
          <small>{splitSign(item)[1]}</small>
        </span>
      );
    return (
      item &&
      cell && (
        <PanelView
          key={at}
          panel={item}
          cell={cell}
          marked={pointed ? linked(row, pointed, at, dependencies) : []}
          numbers={numbersOf(item) ?? numbersOf(exact?.answer?.[at])}
          whyNoNumbers={exact?.error ? "needs a kernel" : "…"}
          point={(element) => point(at, element)}
        />
      )
    );
  }

  return (
    <div ref={element}>
      {breakLines(row, cells, width).map((line) => (
        <div key={line[0]} class="nbt-picture">
          {line.map(itemAt)}
        </div>
      ))}
    </div>
  );
}
