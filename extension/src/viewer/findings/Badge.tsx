import { useEffect } from "preact/hooks";
import { useViewer } from "../state.ts";
import { diagnosis } from "./report.ts";

/** A live session sends scene after scene, and only the one that it rests on is worth a diagnosis. */
const SETTLE_MS = 300;

export function Badge() {
  const { scene } = useViewer().tape;
  const { report, ask, show } = diagnosis.use();

  useEffect(() => {
    if (scene.findings) return;
    const timer = setTimeout(() => ask("findings"), SETTLE_MS);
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
