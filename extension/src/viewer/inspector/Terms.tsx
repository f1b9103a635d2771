import { glanceText } from "../model/format.ts";
import type { Fold, Node } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { type Role, thumbnail } from "../tensor/heat.ts";

export interface Term {
  item: Node | Fold;
  glance: number | undefined;
}

const MAX_TERMS = 8;

/** A row of a node's neighbours, each with the number or thumbnail that passed between them. */
export function Terms({
  label,
  terms,
  of,
  summed,
}: {
  label: string;
  terms: Term[];
  of: Role;
  summed?: boolean;
}) {
  const { tape, precision } = useViewer();
  if (!terms.length) return null;
  const omitted = terms.length - MAX_TERMS;
  return (
    <p class="nbt-terms" data-role={of}>
      <span>{label}</span>
      {omitted > 0 && <span>{omitted} others</span>}
      {terms.slice(-MAX_TERMS).map(({ item, glance: index }, i) => {
        const glance = index === undefined ? undefined : tape.glance(index);
        const text = glance && glanceText(glance, precision);
        return (
          <>
            {summed && (i > 0 || omitted > 0) && "+"}
            <span class="nbt-term">
              <span>{item.title}</span>
              {text ? <code>{text}</code> : glance && <img alt="" src={thumbnail(glance, of)} />}
            </span>
          </>
        );
      })}
    </p>
  );
}
