import ELK, { type ElkNode } from "elkjs/lib/elk-api.js";
import worker from "elkjs/lib/elk-worker.min.js?text";

let elk: InstanceType<typeof ELK> | undefined;

/** Lays a graph out in a worker that all the page's viewers share. */
export function runElk(graph: ElkNode): Promise<ElkNode> {
  elk ??= new ELK({
    algorithms: ["layered"],
    workerFactory: () => new Worker(URL.createObjectURL(new Blob([worker], { type: "text/javascript" }))),
  });
  return elk.layout(graph);
}
