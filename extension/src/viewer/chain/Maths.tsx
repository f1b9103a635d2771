import katex, { type KatexOptions } from "katex";
import { useLayoutEffect, useRef } from "preact/hooks";
import type { Formula } from "../model/explanation.ts";

const COLOURS = ["nbt-upstream", "nbt-local"];
const OPTIONS: KatexOptions = {
  throwOnError: false,
  strict: "ignore",
  maxSize: 10,
  // A formula may pick one of two colours. It may not link, load or style anything.
  trust: (context) => context.command === "\\htmlClass" && COLOURS.includes(context.class),
};

function Maths({ latex }: { latex: string }) {
  const element = useRef<HTMLSpanElement>(null);
  useLayoutEffect(() => {
    // KaTeX writes a formula's own definitions into this object, so each formula gets a new one.
    const macros = { "\\upstream": "\\htmlClass{nbt-upstream}{#1}", "\\local": "\\htmlClass{nbt-local}{#1}" };
    if (element.current) katex.render(`\\displaystyle ${latex}`, element.current, { ...OPTIONS, macros });
  }, [latex]);
  return <span ref={element} />;
}

/** The rule, its numbers and its definitions, on one line if they fit. */
export function Equation({ rule, numbers, where }: Formula) {
  return (
    <div class="nbt-equation">
      {rule && <Maths latex={rule} />}
      {numbers && <Maths latex={`{}= ${numbers}`} />}
      {where.map((definition, i) => (
        <span key={definition} class="nbt-where">
          {i ? "and" : "where"} <Maths latex={definition} />
        </span>
      ))}
    </div>
  );
}
