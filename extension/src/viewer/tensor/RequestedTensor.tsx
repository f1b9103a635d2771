import { signal } from "@preact/signals";
import type { ComponentChildren } from "preact";
import { useLayoutEffect, useMemo, useRef, useState } from "preact/hooks";
import { perViewer } from "../feature.ts";
import type { Detail, Framing, TensorKey, Use } from "../model/host.ts";
import { useViewer } from "../state.ts";
import { useRequest } from "../useRequest.ts";
import { AxisControls } from "./AxisControls.tsx";
import { Figure, TextFigure } from "./Figure.tsx";
import { describeLayout, framingOf } from "./framing.ts";
import { Missing } from "./Missing.tsx";
import { usePicked } from "./picked.ts";
import { Summary } from "./Summary.tsx";

interface Props {
  tensor: TensorKey | { value: number; of: "attention" };
  /** What to draw until there is an answer. */
  meanwhile?: ComponentChildren;
}

/** `usual` is the layout that the tensor came in. `at` is an element to point out. */
type Choice = Framing & { usual?: Use[]; at?: [number, number] };

/** By value, so that its data and its gradient show the same slice. */
const choices = perViewer(() => signal<Record<string, Choice>>({}));
/** In pixels, as tensor.css draws them. */
const [BESIDE, HEIGHT, TEXT, HEADS] = [262, 196, 48, 26];

/** A tensor that comes from the host, with the controls that choose which picture of it. */
export function RequestedTensor({ tensor, meanwhile }: Props) {
  const { tape } = useViewer();
  const chosen = choices.use();
  const picked = usePicked(tensor.value);
  const of = tensor.of === "attention" ? "data" : tensor.of;
  const value = tensor.of === "attention" ? undefined : tape.value(tensor.value);
  const key = `${tensor.value} ${value?.shape ?? tensor.of}`;
  const { usual, at, ...framing }: Choice = chosen.value[key] ?? { layout: "usual" };
  const { answer, error } = useRequest("tensor", { ...tensor, ...framing });
  // While another slice is on its way, the last one stays, faded.
  const last = useMemo((): { current?: Detail } => ({}), [tape.scene]);
  if (answer && "layout" in answer) last.current = answer;
  const detail = last.current;

  const element = useRef<HTMLDivElement>(null);
  const [width, setWidth] = useState(600);
  useLayoutEffect(() => {
    const measure = () => setWidth((old) => element.current?.clientWidth || old);
    const observer = new ResizeObserver(measure);
    if (element.current) observer.observe(element.current);
    measure();
    return () => observer.disconnect();
  }, [detail === undefined]);

  function frame(next: Choice) {
    const first = usual ?? detail?.layout;
    // A saved copy has the first picture under the name "usual".
    const layout = String(next.layout) === String(first) ? "usual" : next.layout;
    chosen.value = { ...chosen.value, [key]: { ...next, layout, usual: first } };
  }

  const stillShown = detail && ` The picture is still of ${describeLayout(detail) || "the earlier view"}.`;
  const status = error ? (
    <p class="nbt-hint">
      {error}
      {stillShown}{" "}
      {usual && (
        <button type="button" class="nbt-link" onClick={() => frame({ layout: usual })}>
          Back to the first view
        </button>
      )}
    </p>
  ) : (
    !answer && <p class="nbt-hint nbt-waiting">Waiting for the kernel…{stillShown}</p>
  );
  if (answer && "missing" in answer) return <Missing reason={answer.missing} />;
  const sketch = answer && "sketch" in answer ? answer : undefined;
  if (sketch || !detail) {
    return (
      <div class="nbt-tensor">
        {meanwhile && <div class="nbt-figure">{meanwhile}</div>}
        <div class="nbt-beside">
          {sketch && (
            <>
              <Summary whole={sketch.statistics} of={of} />
              <p class="nbt-hint">
                {sketch.why ?? (
                  <>
                    Only this summary was kept. Raise <code>max_bytes</code> to keep the whole tensor.
                  </>
                )}
              </p>
            </>
          )}
          {status}
        </div>
      </div>
    );
  }

  const { text, heads, largest } = detail;
  const room = {
    width: width - BESIDE < 200 ? width : width - BESIDE,
    height: HEIGHT - (text ? TEXT : 0) - (heads ? HEADS : 0),
  };
  const layout = framing.layout === "usual" ? (usual ?? detail.layout) : framing.layout;
  // Another slice keeps the zoom and the page of tiles.
  const places = (uses: Use[]) => String(uses.map((use) => (typeof use === "number" ? 0 : use)));
  const choose = (next: Use[]) => frame({ ...(places(next) === places(layout) && framing), layout: next });
  return (
    <div ref={element} class="nbt-tensor" data-outdated={!answer}>
      {text && (
        <TextFigure detail={detail} text={text} of={of} isIds={Boolean(value?.dtype.includes("int"))} />
      )}
      <div class="nbt-figure" style={{ width: `${room.width}px` }}>
        <Figure
          detail={detail}
          of={of}
          room={room}
          at={answer && at}
          frame={frame}
          picked={value && picked}
        />
      </div>
      <div class="nbt-beside">
        <AxisControls {...{ detail, layout, of, choose }} usual={usual ?? detail.layout} />
        {status}
        <Summary whole={detail.statistics} slice={detail.slice} of={of}>
          {largest && (
            <button type="button" class="nbt-link" onClick={() => frame(framingOf(detail, largest))}>
              {detail.statistics.nan ? "Go to a NaN" : "Go to largest"}
            </button>
          )}
        </Summary>
      </div>
    </div>
  );
}
