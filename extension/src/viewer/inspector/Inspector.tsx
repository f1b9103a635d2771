import { useViewer } from "../state.ts";
import { TABS } from "./tabs.ts";

export function Inspector() {
  const state = useViewer();
  const phase = state.moment.value.step?.phase ?? "start";
  const shown =
    TABS.find(({ name }) => name === state.tab.value) ?? TABS.find(({ suits }) => suits?.includes(phase));
  return (
    <div class="nbt-inspector">
      <div class="nbt-tabs" role="tablist" aria-label="Inspector">
        {TABS.map((tab) => (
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
