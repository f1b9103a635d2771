import { unpack } from "./packing.ts";
import type { Edge, Fold, Node, Preview, Scene, Site, Value } from "./scene.ts";
import { expandRuns, type Step } from "./timeline.ts";

/** A scene with the look-ups that stepping needs. */
export class Tape {
  readonly scene: Scene;
  readonly steps: Step[];
  readonly folds: Map<string, Fold>;
  readonly nodes: Map<string, Node>;
  readonly edgesInto: Map<string, Edge[]>;
  readonly hasTangents: boolean;
  /** Whether anything on it has more than one element. */
  readonly hasTensors: boolean;
  /** By op: the position of its forward step. */
  readonly forwardAt: number[] = [];
  private readonly itemsByOp: (Node | Fold)[];

  constructor(packed: Scene) {
    const scene = unpack(packed);
    this.scene = scene;
    this.steps = expandRuns(scene.runs);
    this.folds = new Map(scene.folds.map((fold) => [fold.id, fold]));
    this.nodes = new Map(scene.nodes.map((node) => [node.id, node]));
    this.edgesInto = Map.groupBy(scene.edges, (edge) => edge.target);
    this.hasTangents = Object.values(scene.values).some((value) => value.tangent);
    this.hasTensors = Object.values(scene.values).some(({ shape }) => shape.some((size) => size > 1));
    this.itemsByOp = new Array(scene.opSites.length);
    for (const fold of scene.folds) if (fold.sealed) this.itemsByOp.fill(fold, fold.first, fold.last + 1);
    for (const node of scene.nodes) if (node.op !== undefined) this.itemsByOp[node.op] = node;
    this.steps.forEach((step, i) => {
      if (step.phase === "forward") this.forwardAt[step.op] = i + 1;
    });
  }

  /** An op's own node, or the sealed fold that hides it. */
  itemOf(op: number): Node | Fold {
    return present(this.itemsByOp[op], `op ${op}`);
  }

  /** The op that made a value. There is none for a tensor from outside. */
  makerOf(value: Value): number | undefined {
    return this.steps[value.at - 1]?.op;
  }

  item(id: string): Node | Fold | undefined {
    return this.nodes.get(id) ?? this.folds.get(id);
  }

  site(op: number): Site {
    return present(this.scene.sites[this.scene.opSites[op] ?? -1], `site for op ${op}`);
  }

  value(index: number): Value {
    return present(this.scene.values[index], `value ${index}`);
  }

  preview(index: number): Preview {
    return present(this.scene.glances[index], `preview ${index}`);
  }

  /** The folds around a node or fold, outermost first. */
  ancestors(item: Node | Fold): Fold[] {
    const chain: Fold[] = [];
    for (let fold = this.folds.get(item.parent ?? ""); fold; fold = this.folds.get(fold.parent ?? "")) {
      chain.unshift(fold);
    }
    return chain;
  }
}

export function isFold(item: Node | Fold): item is Fold {
  return "sealed" in item;
}

function present<T>(found: T | undefined, what: string): T {
  if (found === undefined) throw new Error(`The scene has no ${what}`);
  return found;
}
