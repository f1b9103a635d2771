import { useRef, useState } from "preact/hooks";
import type { Part } from "../model/explanation.ts";
import type { Requests } from "../model/host.ts";
import { useRequest } from "../useRequest.ts";
import { Equation } from "./Maths.tsx";
import { type ExactRow, RowView } from "./RowView.tsx";

/** In pixels: an element's sum on two lines. */
const SUM_HEIGHT = 80;

interface Props {
  part: Part;
  place: Requests["jacobian"]["request"];
  exact: ExactRow;
}

/** One term or sum. In a small term, pointing at an element of the result writes out that element's sum. */
export function PartView({ part, place, exact }: Props) {
  const root = useRef<HTMLDivElement>(null);
  const [asJacobian, setAsJacobian] = useState(false);
  const [pointed, setPointed] = useState<{ element: number; hasRoom: boolean }>();
  const hasJacobian = part.hasJacobian && part.picture.length > 0;
  const { answer, error } = useRequest(
    "jacobian",
    hasJacobian && (asJacobian || pointed) ? place : undefined,
  );
  const jacobian = answer && "picture" in answer ? answer : undefined;
  const whyNone = answer && "missing" in answer ? answer.missing : error;
  const shown: Part = asJacobian && jacobian ? jacobian : part;
  const { call, rule, numbers = "", where = [], picture, text } = shown;
  const sum = pointed && jacobian?.elements[pointed.element];
  // The equation leaves out its numbers if a picture shows them. Some pictures lack the op's own tensors.
  const hasFactors = picture.some((item) => typeof item === "object" && item.of === "data");
  const hasOwnNumbers = !picture.length || (!hasFactors && numbers.includes("\\local{{\\begin"));
  // Several definitions would push the picture out of sight, so they follow it.
  const later = picture.length && where.length > 1 ? where : [];

  function onResult(element: number | undefined) {
    const bottomOf = (found?: Element | null) => found?.getBoundingClientRect().bottom ?? 0;
    const lines = root.current?.querySelector(".nbt-picture:last-child");
    const hasRoom = bottomOf(root.current?.closest(".nbt-panel")) - bottomOf(lines) >= SUM_HEIGHT;
    setPointed(element === undefined ? undefined : { element, hasRoom });
  }

  return (
    <div ref={root} class="nbt-part">
      {call && <code>{call}</code>}
      {rule && (
        <Equation rule={rule} numbers={hasOwnNumbers ? numbers : ""} where={later.length ? [] : where} />
      )}
      {picture.length > 0 && (
        <RowView row={picture} op={place.op} exact={shown === part ? exact : undefined} onResult={onResult} />
      )}
      {sum && (
        <div class="nbt-element-sum" data-over={!pointed.hasRoom}>
          <Equation {...sum} />
        </div>
      )}
      {later.length > 0 && <Equation rule="" numbers="" where={later} />}
      {text && (
        <p>
          {asJacobian && whyNone ? whyNone : text}{" "}
          {hasJacobian && (
            <button type="button" class="nbt-link" onClick={() => setAsJacobian(!asJacobian)}>
              {asJacobian ? "Hide the Jacobian" : "Show the Jacobian"}
            </button>
          )}
        </p>
      )}
    </div>
  );
}
