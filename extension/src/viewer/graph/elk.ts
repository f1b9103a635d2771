import ELK, { type ElkNode } from "elkjs/lib/elk-api.js";
import worker from "elkjs/lib/elk-worker.min.js?text";

let elk: InstanceType<typeof ELK> | undefined;

/** A worker's first layout is far slower than its next, so it practises on this. */
const PRACTICE: ElkNode = {
  id: "root",
  children: ["a", "b", "c"].map((id) => ({ id, width: 1, height: 1 })),
  edges: ["ab", "bc", "ac"].map((id) => ({ id, sources: [id.charAt(0)], targets: [id.charAt(1)] })),
};

/** Starts the worker that all the page's viewers share. */
export function startElk(): InstanceType<typeof ELK> {
  if (elk) return elk;
  elk = new ELK({
    algorithms: ["layered"],
    workerFactory: () => new Worker(URL.createObjectURL(new Blob([worker], { type: "text/javascript" }))),
  });
  void elk.layout(PRACTICE).catch(() => {});
  return elk;
}

export const runElk = (graph: ElkNode): Promise<ElkNode> => startElk().layout(graph);
