import { useLayoutEffect, useMemo, useState } from "preact/hooks";
import type { Fold, Node } from "../model/scene.ts";
import { isFold } from "../model/tape.ts";
import { useViewer } from "../state.ts";
import { useRequest } from "../useRequest.ts";
import { exploring } from "./exploring.ts";
import { MEASURES, type Measure, RAMP, tintOf } from "./tints.ts";

function spanOf(item: Node | Fold): [number, number] | undefined {
  return isFold(item) ? [item.first, item.last] : item.op === undefined ? undefined : [item.op, item.op];
}

/** The choice of what to colour the cards by, and the legend. */
export function Colouring() {
  const state = useViewer();
  const { tints } = exploring.use();
  const { cards, tape } = state.drawing.value;
  const [chosen, choose] = useState<Measure | "">("");
  const by = chosen === "gradient" && state.isQuizzing ? "" : chosen;
  const latest = state.moment.value.step?.latestPass ?? -1;
  const isEarly = by === "gradient" && latest < 0;
  const pass = by === "gradient" && latest < tape.scene.passes - 1 ? latest : undefined;
  const { items, request } = useMemo(() => {
    const all = by ? [...new Set([...cards.values()].map(({ item }) => item))] : [];
    const [ofOps, leaves] = [all.filter(spanOf), all.filter((item) => !spanOf(item))];
    const spans = ofOps.map(spanOf).filter((span) => span !== undefined);
    const values = leaves.flatMap((leaf) => leaf.values);
    return {
      items: [...ofOps, ...leaves],
      request: by && !isEarly ? { by, pass, spans, values } : undefined,
    };
  }, [cards, by, pass]);
  const { answer, error } = useRequest("measure", request);
  const scaled = answer?.figures.filter(
    (figure): figure is number => typeof figure === "number" && figure > 0,
  );
  const [low, high] = [Math.min(...(scaled ?? [])), Math.max(...(scaled ?? []))];

  useLayoutEffect(() => {
    tints.value = new Map(
      items.flatMap(({ id }, i) => {
        const figure = answer?.figures[i] ?? null;
        return by && figure !== null ? [[id, tintOf(by, figure, low, high)]] : [];
      }),
    );
  }, [answer, items]);

  const { passes, timed } = tape.scene;
  const offered = { gradient: passes > 0 && !state.isQuizzing, time: timed, saved: true };
  return (
    <>
      <select
        aria-label="Colour by"
        value={by}
        onChange={(event) => choose(event.currentTarget.value as Measure | "")}
      >
        <option value="">Colour…</option>
        {Object.entries(MEASURES).map(
          ([key, { name }]) =>
            offered[key as Measure] && (
              <option key={key} value={key}>
                {name}
              </option>
            ),
        )}
      </select>
      {by && (
        <p class="nbt-legend">
          {scaled?.length ? (
            <>
              <b>
                {MEASURES[by].name}
                {by === "gradient" && passes > 1 && ` up to pass ${latest + 1}`}
              </b>
              <span>{MEASURES[by].format(low)}</span>
              <i style={{ background: `linear-gradient(90deg, ${RAMP.join()})` }} />
              <span>{MEASURES[by].format(high)}</span>
              Log scale. A group shows {MEASURES[by].ofFold}.
            </>
          ) : isEarly ? (
            "No backward pass has begun at this step."
          ) : (
            (error ?? (answer ? "No card here has a figure above zero." : "Measuring…"))
          )}
        </p>
      )}
    </>
  );
}
