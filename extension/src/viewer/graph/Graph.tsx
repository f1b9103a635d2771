import { exploring } from "../explore/exploring.ts";
import { toggle } from "../explore/moves.ts";
import { FeatureSlot } from "../features.tsx";
import { isFold } from "../model/tape.ts";
import { useViewer } from "../state.ts";
import { IconButton } from "../toolbar/IconButton.tsx";
import { Box } from "./Box.tsx";
import { CardView } from "./CardView.tsx";
import { Overview } from "./Overview.tsx";
import { RouteView } from "./RouteView.tsx";
import type { Rect } from "./routes.ts";
import { StepLabels } from "./StepLabels.tsx";
import { useCamera } from "./useCamera.ts";
import { useNearby } from "./useNearby.ts";
import { ZoomedOutLabels } from "./ZoomedOutLabels.tsx";

const ZOOM_STEP = 1.3;

export function Graph() {
  const state = useViewer();
  const { svg, stage, camera, height } = useCamera();
  const isNear = useNearby();
  const rectIsNear = ({ x, width }: Rect) => isNear(x, x + width);
  const drawing = state.drawing.value;
  const moment = state.moment.value;
  const { position, step } = moment;
  const reached = ({ at }: { at: number }) => at <= position;
  const current = step && drawing.owners.get(drawing.tape.itemOf(step.op).id);
  const selected = drawing.owners.get(state.selection.value?.id ?? "");
  const cards = [...drawing.cards.values()].filter(reached);
  const routes = drawing.routes
    .filter(reached)
    .filter(({ points }) => isNear(points[0]?.x ?? 0, points.at(-1)?.x ?? 0));
  const inputs = routes.filter(({ target }) => target === current);
  const { highlighted, tints, cone, clearHighlight } = exploring.use();
  const ids = highlighted.value;
  const isDim = (id: string) => ids !== null && !ids.has(drawing.cards.get(id)?.item.id ?? id);

  function onClick(event: MouseEvent) {
    const target = event.target as Element;
    const item = drawing.tape.item(target.closest("[data-id]")?.getAttribute("data-id") ?? "");
    const isHandle = target.closest(".nbt-handle") !== null;
    if (!item || target.matches(".nbt-box > .nbt-frame")) clearHighlight();
    else if (cone.value && !isHandle) cone.value = { ...cone.value, id: item.id };
    if (item && isFold(item) && (isHandle ? event.detail < 2 : event.detail === 2)) void toggle(state, item);
    else if (!isHandle) state.select(item);
  }

  return (
    <div class="nbt-graph" style={height ? { height: `${height}px` } : undefined}>
      {/* biome-ignore lint/a11y/useKeyWithClickEvents: keys.ts and the Tape tab do the same by keyboard */}
      <svg ref={svg} aria-label="Computation graph" onClick={onClick}>
        <g ref={stage} class="nbt-stage">
          {drawing.boxes
            .filter(reached)
            .filter(rectIsNear)
            .map((box) => (
              <Box key={box.fold.id} box={box} dim={isDim(box.fold.id)} />
            ))}
          {routes.map((route) => (
            <RouteView
              key={route.key}
              route={route}
              moment={moment}
              intoCurrent={route.target === current}
              dim={isDim(route.source) || isDim(route.target)}
            />
          ))}
          {cards.filter(rectIsNear).map((card) => (
            <CardView
              key={card.id}
              card={card}
              moment={moment}
              current={card.id === current ? step?.phase : undefined}
              selected={card.item.id === selected}
              dim={isDim(card.id)}
              tint={tints.value.get(card.item.id)}
            />
          ))}
          <FeatureSlot at="Overlay" />
          {step?.phase === "backward" && <StepLabels key={position} routes={inputs} />}
        </g>
      </svg>
      {cards.length === 0 ? (
        <p class="nbt-empty">
          {state.end
            ? "Every tensor on this tape is made by one of its ops. Step forward to see the first."
            : state.program.isLive
              ? "Step forward to run the first op, or click a line's number to stop there."
              : state.program.report.value?.status === "closed"
                ? "This session had not run its first step."
                : "This tape is empty: no torch op ran while it was recording."}
        </p>
      ) : (
        <div class="nbt-zoom">
          <IconButton icon="minus" name="Zoom out" act={() => camera.current?.zoomBy(1 / ZOOM_STEP)} />
          <IconButton icon="plus" name="Zoom in" act={() => camera.current?.zoomBy(ZOOM_STEP)} />
          <button
            type="button"
            class="nbt-button"
            title="Fit the whole graph"
            onClick={() => camera.current?.fit()}
          >
            Fit
          </button>
        </div>
      )}
      <ZoomedOutLabels zoomTo={(rect) => camera.current?.fit(rect)} />
      <Overview panTo={(rect) => camera.current?.panTo(rect)} />
      {state.statusMessage.value && <p class="nbt-activity">{state.statusMessage.value}</p>}
    </div>
  );
}
