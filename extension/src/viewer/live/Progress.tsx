import { useEffect, useState } from "preact/hooks";
import { counted } from "../model/format.ts";
import type { Requests } from "../model/host.ts";
import { useViewer } from "../state.ts";

const POLL_MS = 500;

/** How far a running program has got. It is asked for, since a whole scene would slow the program down. */
export function Progress() {
  const { host } = useViewer();
  const [progress, setProgress] = useState<Requests["progress"]["answer"]>();

  useEffect(() => {
    let isShown = true;
    const ask = async () => {
      const answer = isShown && (await host.request("progress", {}).catch(() => undefined));
      if (!answer || !isShown) return;
      setProgress(answer);
      setTimeout(ask, POLL_MS);
    };
    setTimeout(ask, POLL_MS);
    return () => {
      isShown = false;
    };
  }, [host]);

  if (!progress) return null;
  const { ops, passes, unreached } = progress;
  const backward = `${passes.toLocaleString("en")} backward ${passes === 1 ? "pass" : "passes"}`;
  return (
    <span class="nbt-progress">
      {counted(ops, "op")}
      {passes > 0 && ` and ${backward}`} so far. {unreached}
    </span>
  );
}
