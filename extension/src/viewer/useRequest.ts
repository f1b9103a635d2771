import { useEffect, useState } from "preact/hooks";
import type { Requests } from "./model/host.ts";
import type { Scene } from "./model/scene.ts";
import { messageOf, useViewer } from "./state.ts";

export type Outcome<Answer> = { answer?: Answer; error?: string };

/** Stepping or scrubbing past something is no reason to ask about it. */
const SETTLE_MS = 120;
const MAX_REMEMBERED = 48;
/** The next scene may have other numbers under the same keys, so answers go when their scene does. */
const remembered = new WeakMap<Scene, Map<string, unknown>>();

/**
 * Asks the host once the user has rested on something. The outcome is empty until the answer comes,
 * and while there is no request.
 */
export function useRequest<Kind extends keyof Requests>(
  kind: Kind,
  request: Requests[Kind]["request"] | undefined,
): Outcome<Requests[Kind]["answer"]> {
  const { host, tape } = useViewer();
  const { scene } = tape;
  const key = JSON.stringify([kind, request]);
  const [latest, setLatest] = useState<{ key: string; scene: Scene; error?: string }>();
  const answers = remembered.get(scene) ?? new Map<string, unknown>();
  remembered.set(scene, answers);
  const answer = answers.get(key) as Requests[Kind]["answer"] | undefined;
  // Not looked up in the effect: an answer that was given up on may come after this render and before that.
  const isNeeded = request !== undefined && answer === undefined;

  useEffect(() => {
    if (!isNeeded) return;
    let wanted = true;
    const timer = setTimeout(async () => {
      try {
        answers.set(key, await host.request(kind, request));
        if (answers.size > MAX_REMEMBERED) answers.delete(answers.keys().next().value ?? "");
        if (wanted) setLatest({ key, scene });
      } catch (error) {
        if (wanted) setLatest({ key, scene, error: messageOf(error) });
      }
    }, SETTLE_MS);
    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, [key, scene, isNeeded]);

  return { answer, error: latest?.key === key && latest.scene === scene ? latest.error : undefined };
}
