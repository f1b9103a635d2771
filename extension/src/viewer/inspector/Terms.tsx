import { previewText } from "../model/format.ts";
import type { Fold, Node, Role } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { thumbnail } from "../tensor/heat.ts";

export interface Term {
  item: Node | Fold;
  preview: number | undefined;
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
      {terms.slice(-MAX_TERMS).map(({ item, preview: index }, i) => {
        const preview = index === undefined ? undefined : tape.preview(index);
        const text = preview && previewText(preview, precision);
        return (
          <>
            {summed && (i > 0 || omitted > 0) && "+"}
            <span class="nbt-term">
              <span>{item.title}</span>
              {text ? <code>{text}</code> : preview && <img alt="" src={thumbnail(preview, of)} />}
            </span>
          </>
        );
      })}
    </p>
  );
}
