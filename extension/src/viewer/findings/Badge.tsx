import { useEffect } from "preact/hooks";
import { useViewer } from "../state.ts";
import { diagnosis } from "./report.ts";

/** Wait this long before asking. A running session sends many scenes, and only the last needs findings. */
const DEBOUNCE_MS = 300;

export function Badge() {
  const { scene } = useViewer().tape;
  const { report, ask, show } = diagnosis.use();

  useEffect(() => {
    if (scene.findings) return;
    const timer = setTimeout(() => ask("findings"), DEBOUNCE_MS);
    return () => clearTimeout(timer);
  }, [scene]);

  const [first, count] = [report.value?.found[0], report.value?.count];
  if (!first) return null;
  return (
    <button type="button" class="nbt-badge" title={first.kind} onClick={() => show(first)}>
      <span class="nbt-icon" data-icon="finding" />
      {count} {count === 1 ? "finding" : "findings"}
    </button>
  );
}
