import { useEffect, useId, useRef, useState } from "preact/hooks";
import { focusViewer } from "../focus.ts";
import { counted } from "../model/format.ts";
import { isFold, type Tape } from "../model/tape.ts";
import { opOf } from "../source/locate.ts";
import { useViewer, type ViewerState } from "../state.ts";
import { useRequest } from "../useRequest.ts";
import { foldInside, reveal } from "./moves.ts";

/** A name that nbtensor/view/search.py found, with the first of `count` ops that it names. */
interface Hit {
  kind: "op" | "leaf" | "group";
  title: string;
  detail: string;
  op: number;
  count: number;
}

declare module "../model/host.ts" {
  interface Requests {
    search: { request: { text: string }; answer: { hits: Hit[]; more: number } };
  }
}

/** What can be found with no kernel. */
function hitsInScene(tape: Tape, text: string): Hit[] {
  return [...tape.scene.folds, ...tape.scene.nodes].flatMap((item): Hit[] => {
    const detail = isFold(item) ? item.type : item.op === undefined ? item.label : tape.site(item.op).name;
    if (!`${item.title} ${detail}`.toLowerCase().includes(text.toLowerCase())) return [];
    const op = isFold(item) ? item.first : opOf(tape, item);
    const kind = isFold(item) ? "group" : item.op === undefined ? "leaf" : "op";
    return op === undefined ? [] : [{ kind, title: item.title, detail, op, count: 1 }];
  });
}

async function goToHit(state: ViewerState, { kind, title, op }: Hit): Promise<void> {
  await reveal(state, op);
  const { tape } = state;
  const opItem = tape.itemOf(op);
  // A title in a box leaves out the path of that box.
  const isNamed = (name: string) => title === name || title.endsWith(`.${name}`);
  const box = tape.ancestors(opItem).findLast((fold) => isNamed(fold.count ? fold.type : fold.title));
  const inputs = (tape.edgesInto.get(opItem.id) ?? []).map(({ source }) => tape.nodes.get(source));
  const leaf = inputs.find((node) => node && isNamed(node.title));
  if (kind === "leaf" && leaf) state.select(leaf);
  if (kind === "group" && box) {
    await foldInside(state, box);
    state.selectOp(op);
  }
}

export function Search() {
  const state = useViewer();
  const list = useId();
  const field = useRef<HTMLInputElement>(null);
  const leave = () => focusViewer(field.current);
  const [typed, type] = useState("");
  const [active, activate] = useState<number>();
  const text = typed.trim();
  const isOpen = active !== undefined && text !== "";
  const { answer, error } = useRequest("search", isOpen ? { text } : undefined);
  const hits = answer?.hits ?? (isOpen ? hitsInScene(state.tape, text).slice(0, 40) : []);
  const choose = (hit: Hit | undefined) => {
    if (!hit) return;
    leave();
    void goToHit(state, hit);
  };
  const [isWaiting, wait] = useState(false);
  // Enter may come before the answer does.
  useEffect(() => {
    if (!isWaiting || !(answer || error)) return;
    wait(false);
    choose(hits[0]);
  }, [isWaiting, answer, error]);

  function onKeyDown(event: KeyboardEvent) {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) activate(Math.max(0, Math.min((active ?? -1) + move, hits.length - 1)));
    else if (event.key === "Enter" && !isOpen) activate(0);
    else if (event.key === "Enter") answer || error || active ? choose(hits[active ?? 0]) : wait(true);
    else if (event.key === "Escape") leave();
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  const remark = error
    ? `Only what is loaded was searched. ${error}`
    : !answer
      ? "Searching…"
      : answer.more
        ? `and ${answer.more} more`
        : !hits.length && "Nothing on the tape has that name.";
  return (
    <div class="nbt-search">
      <input
        ref={field}
        type="text"
        role="combobox"
        aria-label="Search"
        aria-expanded={isOpen}
        aria-controls={list}
        aria-activedescendant={isOpen && hits[active] ? `${list}-${active}` : undefined}
        placeholder="Find a name, op or module"
        title="Search (/)"
        spellcheck={false}
        value={typed}
        onInput={(event) => {
          type(event.currentTarget.value);
          activate(0);
        }}
        onFocus={(event) => event.currentTarget.select()}
        onBlur={() => activate(undefined)}
        onKeyDown={onKeyDown}
      />
      {/* biome-ignore lint/a11y/noStaticElementInteractions: this only keeps the focus in the field */}
      <div class="nbt-hits" hidden={!isOpen} onMouseDown={(event) => event.preventDefault()}>
        <div id={list} role="listbox" aria-label="Matches">
          {hits.map((hit, i) => (
            // biome-ignore lint/a11y/useKeyWithClickEvents: the search field handles the keys
            <div
              key={i}
              ref={(row) => void (i === active && row?.scrollIntoView({ block: "nearest" }))}
              id={`${list}-${i}`}
              role="option"
              tabIndex={-1}
              aria-selected={i === active}
              onClick={() => choose(hit)}
            >
              <b>{hit.title}</b>
              <span>{[hit.detail, ...(hit.count > 1 ? [counted(hit.count, "time")] : [])].join(" · ")}</span>
            </div>
          ))}
        </div>
        {remark && <p>{remark}</p>}
      </div>
    </div>
  );
}
