import { useLayoutEffect, useRef, useState } from "preact/hooks";
import type { Row } from "../model/explanation.ts";
import { useViewer } from "../state.ts";
import { useRequest } from "../useRequest.ts";
import { linked, type Pointed } from "./links.ts";
import { PanelView } from "./PanelView.tsx";
import { cellSizes, splitSign } from "./sizes.ts";

/** A new row starts with the last one's width. That is usually right, which saves a second render. */
let lastWidth = 560;

/** A picture of tensors. Pointing at an element marks those that belong with it. */
export function RowView({ row, op }: { row: Row; op: number }) {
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
              point={(element) => setPointed(element === undefined ? undefined : { at, element })}
            />
          )
        ),
      )}
    </div>
  );
}
