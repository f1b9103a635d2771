/** The examples, terms and paths of an answer. Clicking one shows its own flows on the graph. */

import type { ComponentChildren } from "preact";
import { counted, formatNumber, toReal } from "../model/format.ts";
import type { Real } from "../model/scene.ts";
import { useViewer } from "../state.ts";
import { ImageView } from "../tensor/ImageView.tsx";
import { TokenText } from "../tensor/TokenText.tsx";
import { type Answer, type Example, encoded, type Path, percentOf, signOf, sizeOf } from "./answer.ts";
import { inquiries, type Section } from "./inquiry.ts";

/** A longer product shows this many slopes at each end, and those between as one number. */
const SLOPES_AT_ENDS = 6;

export function Examples({ answer }: { answer: Answer }) {
  const { precision } = useViewer();
  const { examples = [], exampleCount = 0, rest = 0, total } = answer;
  if (!examples.length) return null;
  const hasRest =
    Number.isFinite(toReal(rest)) &&
    sizeOf(rest) > 0.005 * Math.max(sizeOf(total), sizeOf(examples[0]?.share ?? 0));
  const remarks = [
    examples.length < exampleCount &&
      `the largest ${examples.length} of ${exampleCount.toLocaleString("en")}`,
    hasRest && `${formatNumber(rest, precision)} passes through no example`,
  ];
  return (
    <List title="Examples" remarks={remarks} tiled={examples.every(({ image }) => image)}>
      {examples.map((example, at) => (
        <Share key={at} answer={answer} section="examples" at={at}>
          <Itself example={example} />
        </Share>
      ))}
    </List>
  );
}

function Itself({ example: { name, image, tokens, label, inputs } }: { example: Example }) {
  const { precision } = useViewer();
  const rows = inputs.map(([input, numbers]) => {
    const listed = numbers.map((number) => formatNumber(number, precision)).join(", ");
    return `${input} = ${numbers.length > 1 ? `[${listed}]` : listed}`;
  });
  return (
    <>
      {image && <ImageView file={image} />}
      <b>{name}</b>
      {tokens && <TokenText tokens={tokens} of="data" />}
      <small>{[label, ...rows].filter(Boolean).join(" · ")}</small>
    </>
  );
}

export function Terms({ answer }: { answer: Answer }) {
  const { precision } = useViewer();
  const { terms = [], termCount = 0, index } = answer;
  if (!terms.length) return null;
  const remark =
    terms.length < termCount && `the largest ${terms.length} of ${termCount.toLocaleString("en")}`;
  return (
    <List title="Terms of the loss" remarks={[remark]}>
      {terms.map(({ name, norm, cosines = [] }, at) => (
        <Share key={at} answer={answer} section="terms" at={at}>
          <b>{name}</b>
          {norm !== undefined && index?.length !== 0 && (
            <small>
              {[
                `norm ${formatNumber(norm, precision)}`,
                ...cosines.flatMap((cosine, other) =>
                  other === at ? [] : agreement(cosine, terms[other]?.name),
                ),
              ].join(" · ")}
            </small>
          )}
        </Share>
      ))}
    </List>
  );
}

/** There is no cosine with a gradient that is 0. */
function agreement(cosine: Real, other = ""): string[] {
  if (typeof cosine !== "number") return [];
  const words = cosine > 0.1 ? "agrees with" : cosine < -0.1 ? "opposes" : "is orthogonal to";
  return [
    `${Math.abs(cosine) <= 0.1 && cosine ? "is nearly orthogonal to" : words} ${other} (cos ${cosine.toFixed(2)})`,
  ];
}

export function Paths({ answer }: { answer: Answer }) {
  const { precision } = useViewer();
  const { paths = [], otherPaths } = answer;
  if (!paths.length) return null;
  const { count = 0, share = null } = otherPaths ?? {};
  const giving = share === null ? "" : `: ${formatNumber(share, precision)} in all`;
  return (
    <>
      <List title={otherPaths ? "Paths" : "Heaviest paths"} untitled={otherPaths !== undefined}>
        {paths.map((path, at) => (
          <Share key={at} answer={answer} section="paths" at={at}>
            {path.slopes?.length ? <Product path={path} /> : <code title={path.name}>{path.name}</code>}
          </Share>
        ))}
      </List>
      {count > 0 && <p class="nbt-hint">{`And ${counted(count, "lighter path")}${giving}.`}</p>}
    </>
  );
}

/** Each slope over the derivative that it is. */
function Product({ path: { slopes = [], seed = 1 } }: { path: Path }) {
  const { precision } = useViewer();
  const shown = [...slopes];
  if (shown.length > 2 * SLOPES_AT_ENDS + 1) {
    const between = shown.slice(SLOPES_AT_ENDS, -SLOPES_AT_ENDS);
    const isKnown = between.every(({ number }) => number !== null);
    const number = isKnown ? between.reduce((product, slope) => product * (slope.number ?? 1), 1) : null;
    shown.splice(SLOPES_AT_ENDS, between.length, { of: counted(between.length, "slope"), by: "", number });
  }
  const factors = shown.map(({ of, by, number }) => ({
    number,
    name: by ? `→ ${of}` : `→ ${of} →`,
    title: by ? `The slope of ${of} by ${by}` : `The product of ${of}`,
  }));
  if (seed !== 1)
    factors.push({ number: seed, name: "seed", title: "The gradient that the pass starts with" });
  return (
    <span class="nbt-product">
      {factors.map(({ number, name, title }, i) => (
        <span
          key={i}
          title={
            number === null ? `${title} was not recorded: the gradient after it is 0 or not finite` : title
          }
        >
          <code>
            {i ? " × " : " = "}
            {number === null ? "?" : signed(encoded(number), precision)}
          </code>
          <small>{name}</small>
        </span>
      ))}
    </span>
  );
}

interface ListProps {
  title: string;
  remarks?: (string | false)[];
  tiled?: boolean;
  untitled?: boolean;
  children: ComponentChildren;
}

function List({ title, remarks = [], tiled, untitled, children }: ListProps) {
  return (
    <>
      {!untitled && (
        <p class="nbt-heading">
          <b>{title}</b>
          <span>{remarks.filter(Boolean).join(" · ")}</span>
        </p>
      )}
      <ol class="nbt-shares" aria-label={title} data-tiled={tiled}>
        {children}
      </ol>
    </>
  );
}

interface ShareProps {
  answer: Answer;
  section: Section;
  at: number;
  children: ComponentChildren;
}

function Share({ answer, section, at, children }: ShareProps) {
  const { precision } = useViewer();
  const inquiry = inquiries.use();
  const parts = answer[section] ?? [];
  const share = parts[at]?.share ?? null;
  const largest = Math.max(...parts.map((part) => sizeOf(part.share)).filter(Number.isFinite), 0) || 1;
  return (
    <li>
      <button
        type="button"
        aria-pressed={inquiry.part.value === parts[at]}
        onClick={() => inquiry.toggle(section, at)}
      >
        <span class="nbt-share-bar">
          <i
            data-sign={signOf(share)}
            style={{ width: `${100 * Math.min(Math.max(sizeOf(share), 0) / largest, 1)}%` }}
          />
        </span>
        <span class="nbt-percent">{percentOf(share, answer.total)}</span>
        <code class="nbt-share">{share === null ? "?" : signed(share, precision)}</code>
        <span class="nbt-share-of">{children}</span>
      </button>
    </li>
  );
}

function signed(number: Real, precision: number): string {
  return formatNumber(number, precision).replace(/^-/, "−");
}
