import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Row } from "../model/explanation.ts";
import { useViewer } from "../state.ts";
import { type Outcome, useRequest } from "../useRequest.ts";
import { linked, type Pointed } from "./links.ts";
import { PanelView } from "./PanelView.tsx";
import { cellSizes, splitSign } from "./sizes.ts";

/** A new row starts with the last one's width. That is usually right, which saves a second render. */
let lastWidth = 560;

/** The same row with the number of every cell, once it has been asked for. */
export type ExactRow = Outcome<Row> & { ask: () => void };

/** A picture of tensors. Pointing at an element marks those that belong with it. */
export function RowView({ row, op, exact }: { row: Row; op: number; exact: ExactRow }) {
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
  return (
    <div ref={element} class="nbt-picture">
      {row.map((item, at) =>
        typeof item === "string" ? (
          <span key={at} class="nbt-sign">
            {splitSign(item)[0]}
            <small>{splitSign(item)[1]}</small>
          </span>
        ) : (
          cells[at] && (
            <PanelView
              key={at}
              panel={item}
              cell={cells[at]}
              marked={pointed ? linked(row, pointed, at, dependencies) : []}
              numbers={numbersOf(item) ?? numbersOf(exact.answer?.[at])}
              whyNoNumbers={exact.error ? "needs a kernel" : "…"}
              point={(element) => {
                setPointed(element === undefined ? undefined : { at, element });
                if (row.some((other) => typeof other === "object" && "cells" in other.glance)) exact.ask();
              }}
            />
          )
        ),
      )}
    </div>
  );
}
