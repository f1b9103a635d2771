import { useEffect, useState } from "preact/hooks";
import type { Host, Requests } from "./model/host.ts";
import { messageOf, useViewer } from "./state.ts";

export type Outcome<Answer> = { answer?: Answer; error?: string };

/** Stepping or scrubbing past something is no reason to ask about it. */
const SETTLE_MS = 120;
const MOST_REMEMBERED = 48;
const remembered = new WeakMap<Host, Map<string, unknown>>();

/** Asks the host once the user has rested on something. The outcome is empty until the answer comes. */
export function useRequest<Kind extends keyof Requests>(
  kind: Kind,
  request: Requests[Kind]["request"],
): Outcome<Requests[Kind]["answer"]> {
  const { host } = useViewer();
  const key = JSON.stringify([kind, request]);
  const [latest, setLatest] = useState<{ key: string; error?: string }>();
  const answers = remembered.get(host) ?? new Map<string, unknown>();
  remembered.set(host, answers);

  useEffect(() => {
    if (answers.has(key)) return;
    let wanted = true;
    const timer = setTimeout(async () => {
      try {
        answers.set(key, await host.request(kind, request));
        if (answers.size > MOST_REMEMBERED) answers.delete(answers.keys().next().value ?? "");
        if (wanted) setLatest({ key });
      } catch (error) {
        if (wanted) setLatest({ key, error: messageOf(error) });
      }
    }, SETTLE_MS);
    return () => {
      wanted = false;
      clearTimeout(timer);
    };
  }, [key]);

  const answer = answers.get(key) as Requests[Kind]["answer"] | undefined;
  return { answer, error: latest?.key === key ? latest.error : undefined };
}
