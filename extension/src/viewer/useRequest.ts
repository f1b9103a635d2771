import { useEffect, useState } from "preact/hooks";
import type { Requests } from "./model/host.ts";
import type { Scene } from "./model/scene.ts";
import { messageOf, useViewer } from "./state.ts";

export type Outcome<Answer> = { answer?: Answer; error?: string };

/** Wait this long before asking, so that stepping or scrubbing past something sends no request. */
const DEBOUNCE_MS = 120;
const MAX_CACHED = 48;
/** Answers are cached for each scene, since the next may have other numbers under the same keys. */
const cache = new WeakMap<Scene, Map<string, unknown>>();

/**
 * Sends a request to the host once it has stayed the same for a moment. The outcome is empty until the
 * answer comes, and while there is no request.
 */
export function useRequest<Kind extends keyof Requests>(
  kind: Kind,
  request: Requests[Kind]["request"] | undefined,
): Outcome<Requests[Kind]["answer"]> {
  const { host, tape } = useViewer();
  const { scene } = tape;
  const key = JSON.stringify([kind, request]);
  const [latest, setLatest] = useState<{ key: string; scene: Scene; error?: string }>();
  const answers = cache.get(scene) ?? new Map<string, unknown>();
  cache.set(scene, answers);
  const answer = answers.get(key) as Requests[Kind]["answer"] | undefined;
  // Decide this now, not in the effect. A late answer could reach the cache in between, and never be shown.
  const isNeeded = request !== undefined && answer === undefined;

  useEffect(() => {
    if (!isNeeded) return;
    let wanted = true;
    const timer = setTimeout(async () => {
      try {
        answers.set(key, await host.request(kind, request));
        if (answers.size > MAX_CACHED) answers.delete(answers.keys().next().value ?? "");
        if (wanted) setLatest({ key, scene });
      } catch (error) {
        if (wanted) setLatest({ key, scene, error: messageOf(error) });
      }
    }, DEBOUNCE_MS);
    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, [key, scene, isNeeded]);

  return { answer, error: latest?.key === key && latest.scene === scene ? latest.error : undefined };
}
