/** Answers the viewer's requests from a saved bundle. */

import { hitsInScenes } from "../../viewer/explore/hits.ts";
import { explanationKey, type StepKey } from "../../viewer/model/explanation.ts";
import type { Host, Requests } from "../../viewer/model/host.ts";
import type { Scene } from "../../viewer/model/scene.ts";
import { Tape } from "../../viewer/model/tape.ts";
import type { Bundle, Entry } from "./bundle.ts";
import { sceneWith } from "./folds.ts";
import { fromMatrices } from "./matrices.ts";

type Measure = Requests["measure"];

const NEEDS_KERNEL = "needs a kernel, and this is a saved copy. Run the code again to use it.";
const leftOut = (what: string) => `${what} left out of this saved copy, and needs a kernel.`;
const ERRORS: Partial<Record<keyof Requests, string>> = {
  scene: leftOut("The inside of this group was"),
  account: leftOut("This step's chain rule was"),
  jacobian: leftOut("This Jacobian was"),
  tensor: leftOut("This view of the tensor was"),
  findings: leftOut("The diagnosis was"),
  measure: leftOut("This measure was"),
  "check-custom-gradients": `This check ${NEEDS_KERNEL}`,
};

/** The requests that a loaded tape can answer. The others need the original program. */
const READS: (keyof Requests)[] = [
  "scene",
  "account",
  "jacobian",
  "dependencies",
  "tensor",
  "findings",
  "measure",
  "search",
];

/** A key for a request that ignores the order of its fields, and any field that is at its default. */
function keyOf(kind: string, request: object): string {
  const isGiven = (field: unknown) => field != null && !(Array.isArray(field) && !field.some(Boolean));
  return JSON.stringify([kind, ...Object.entries(request).filter(([, field]) => isGiven(field))].sort());
}

/** With no `rest` to answer what the bundle had no room for, such a request fails at once. */
export function savedHost(bundle: Bundle, rest?: Host): { scene: Scene; host: Host } {
  const answers = new Map(bundle.entries.map(([kind, request, answer]) => [keyOf(kind, request), answer]));
  const ofKind = (wanted: string) => bundle.entries.filter(([kind]) => kind === wanted);
  const explanations = Object.fromEntries(
    ofKind("account")
      .filter(([, { numbers }]) => !numbers)
      .map(([, step, explanation]) => [explanationKey(step as unknown as StepKey), explanation]),
  ) as Scene["accounts"];
  const [{ findings, session }] = bundle.scenes;
  const isLive = session?.status === "paused" || session?.status === "running";
  const reason = "A live session needs a kernel. This is a saved copy of it, as it was last seen.";
  const restore = (scene: Scene): Scene => ({
    ...scene,
    accounts: explanations,
    findings: findings ?? (ofKind("findings")[0]?.[2] as Scene["findings"]) ?? null,
    session: isLive ? { ...session, status: "closed", reason } : session,
    noReplay: `Trying other numbers ${NEEDS_KERNEL}`,
    notes: [...scene.notes, rest ? "" : bundle.leftOut].filter(Boolean),
  });

  /** What is known of a tensor whose numbers were left out. A slice of one has no answer of its own. */
  function statistics(request: object, why: string): unknown {
    const statistics = answers.get(keyOf("statistics", request));
    return statistics && { sketch: true, statistics, why };
  }

  let tapes: Tape[] | undefined;
  function search({ text, start }: Requests["search"]["request"]): Requests["search"]["answer"] {
    tapes ??= bundle.scenes.map((scene) => new Tape(scene));
    const drawn = new Set(bundle.scenes.flatMap(({ nodes }) => nodes.flatMap(({ op }) => op ?? [])));
    return {
      ...hitsInScenes(tapes, text, start),
      partial: drawn.size < (tapes[0]?.scene.opSites.length ?? 0),
    };
  }

  function find(kind: keyof Requests, request: object): unknown {
    if (kind === "measure") return measure(ofKind(kind), request as Measure["request"]);
    if (kind === "tensor" && !answers.has(keyOf(kind, request)))
      return fromMatrices(request as Requests["tensor"]["request"], (old) => answers.get(keyOf(kind, old)));
    if (kind === "search") return search(request as Requests["search"]["request"]);
    if (kind !== "scene") return answers.get(keyOf(kind, request));
    const { open } = request as Requests["scene"]["request"];
    if (open.some((address) => address.startsWith("pass")))
      throw new Error(leftOut("This backward pass was"));
    const scene = sceneWith(bundle.scenes, open);
    return scene && restore(scene);
  }

  return {
    scene: restore(bundle.scenes[0]),
    host: {
      async request(kind, request) {
        const saved = find(kind, request);
        if (saved !== undefined && !(rest && Object(saved).partial)) return saved as never;
        let why = ERRORS[kind] ?? `This ${NEEDS_KERNEL}`;
        if (rest && READS.includes(kind)) {
          try {
            const answer = await rest.request(kind, request);
            return (kind === "scene" ? restore(answer as Scene) : answer) as never;
          } catch (error) {
            why += ` The server's could not read the file: ${(error as Error).message}`;
          }
        }
        const part = kind === "tensor" ? statistics(request, why) : saved;
        if (part) return part as never;
        throw new Error(why);
      },
    },
  };
}

/** Picks the cards that the viewer asks about from the bundle's answers, which cover all of its scenes. */
function measure(entries: Entry[], wanted: Measure["request"]): Measure["answer"] | undefined {
  const names = ({ spans, values }: Measure["request"]) => [...spans, ...values].map(String);
  const known = new Map(
    entries
      .filter(([, { by, pass }]) => by === wanted.by && pass === wanted.pass)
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
