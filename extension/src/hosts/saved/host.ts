/** Answers the viewer's requests from a saved bundle. One that it has no answer for fails at once. */

import { explanationKey, type StepKey } from "../../viewer/model/explanation.ts";
import type { Host, Requests } from "../../viewer/model/host.ts";
import type { Scene } from "../../viewer/model/scene.ts";
import type { Bundle, Entry } from "./bundle.ts";
import { sceneWith } from "./folds.ts";
import { fromMatrices } from "./matrices.ts";

type Measure = Requests["measure"];

const NEEDS_KERNEL = "needs a kernel, and this is a saved copy. Run the code again to use it.";
const leftOut = (what: string) => `${what} left out of this saved copy, and needs a kernel.`;
const ERRORS: Partial<Record<keyof Requests, string>> = {
  scene: leftOut("The inside of this group was"),
  account: leftOut("This step's chain rule was"),
  tensor: leftOut("This view of the tensor was"),
  findings: leftOut("The diagnosis was"),
  measure: leftOut("This measure was"),
  search: "The rest needs a kernel.",
  "check-custom-gradients": `This check ${NEEDS_KERNEL}`,
};

/** A key for a request that ignores the order of its fields, and any field that is at its default. */
function keyOf(kind: string, request: object): string {
  const isGiven = (field: unknown) => field != null && !(Array.isArray(field) && !field.some(Boolean));
  return JSON.stringify([kind, ...Object.entries(request).filter(([, field]) => isGiven(field))].sort());
}

export function savedHost(bundle: Bundle): { scene: Scene; host: Host } {
  const answers = new Map(bundle.entries.map(([kind, request, answer]) => [keyOf(kind, request), answer]));
  const ofKind = (wanted: string) => bundle.entries.filter(([kind]) => kind === wanted);
  const explanations = Object.fromEntries(
    ofKind("account")
      .filter(([, { numbers }]) => !numbers)
      .map(([, step, explanation]) => [explanationKey(step as unknown as StepKey), explanation]),
  ) as Scene["accounts"];
  const [{ findings, session }] = bundle.scenes;
  const isLive = session?.status === "paused" || session?.status === "running";
  const reason = "A live session needs a kernel. This is a saved copy of it, from when it was displayed.";
  const restore = (scene: Scene): Scene => ({
    ...scene,
    accounts: explanations,
    findings: findings ?? (ofKind("findings")[0]?.[2] as Scene["findings"]) ?? null,
    session: isLive ? { ...session, status: "closed", reason } : session,
    noReplay: `Trying other numbers ${NEEDS_KERNEL}`,
    notes: [...scene.notes, bundle.leftOut].filter(Boolean),
  });

  function find(kind: keyof Requests, request: object): unknown {
    if (kind === "measure") return measure(ofKind(kind), request as Measure["request"]);
    if (kind === "tensor" && !answers.has(keyOf(kind, request)))
      return fromMatrices(request as Requests["tensor"]["request"], (old) => answers.get(keyOf(kind, old)));
    if (kind !== "scene") return answers.get(keyOf(kind, request));
    const scene = sceneWith(bundle.scenes, (request as Requests["scene"]["request"]).open);
    return scene && restore(scene);
  }

  return {
    scene: restore(bundle.scenes[0]),
    host: {
      async request(kind, request) {
        const answer = find(kind, request);
        if (answer === undefined) throw new Error(ERRORS[kind] ?? `This ${NEEDS_KERNEL}`);
        return answer as never;
      },
    },
  };
}

/** Picks the cards that the viewer asks about from the bundle's answers, which cover all of its scenes. */
function measure(entries: Entry[], wanted: Measure["request"]): Measure["answer"] | undefined {
  const names = ({ spans, values }: Measure["request"]) => [...spans, ...values].map(String);
  const known = new Map(
    entries
      .filter(([, { by }]) => by === wanted.by)
      .flatMap(([, request, answer]) =>
        names(request as Measure["request"]).map((name, i) => [
          name,
          (answer as Measure["answer"]).figures[i],
        ]),
      ),
  );
  const figures = names(wanted).map((name) => known.get(name));
  return figures.every((figure) => figure !== undefined) ? { figures } : undefined;
}
