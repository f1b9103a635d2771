import { useFeatures } from "../features.tsx";
import { useViewer } from "../state.ts";

export function Inspector() {
  const state = useViewer();
  const phase = state.moment.value.step?.phase ?? "start";
  const tabs = useFeatures().flatMap(({ tab }) => (tab && (tab.isOffered?.(state) ?? true) ? [tab] : []));
  const shown =
    tabs.find(({ name }) => name === state.tab.value) ??
    tabs.find(({ defaultFor }) => defaultFor?.includes(phase));
  return (
    <div class="nbt-inspector">
      <div class="nbt-tabs" role="tablist" aria-label="Inspector">
        {tabs.map((tab) => (
          <button
            key={tab.name}
            type="button"
            role="tab"
            aria-selected={tab === shown}
            onClick={() => {
              state.tab.value = tab.name;
            }}
          >
            {tab.name}
          </button>
        ))}
      </div>
      {shown && (
        // biome-ignore lint/a11y/noNoninteractiveTabindex: it scrolls
        <div key={shown.name} class="nbt-panel" role="tabpanel" aria-label={shown.name} tabIndex={0}>
          <shown.Panel />
        </div>
      )}
    </div>
  );
}
