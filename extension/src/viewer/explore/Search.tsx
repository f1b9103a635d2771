import { useEffect, useId, useRef, useState } from "preact/hooks";
import { focusViewer } from "../focus.ts";
import { counted } from "../model/format.ts";
import { useViewer } from "../state.ts";
import { useRequest } from "../useRequest.ts";
import { goToHit, type Hit, hitsInScenes, searchStart } from "./hits.ts";

export function Search() {
  const state = useViewer();
  const list = useId();
  const field = useRef<HTMLInputElement>(null);
  const leave = () => focusViewer(field.current);
  const [typed, type] = useState("");
  const [active, activate] = useState<number>();
  const text = typed.trim();
  const isOpen = active !== undefined && text !== "";
  const start = searchStart(state);
  const { answer, error } = useRequest("search", isOpen ? { text, start } : undefined);
  const hits = answer?.hits ?? (isOpen ? hitsInScenes([state.tape], text, start).hits : []);
  const choose = (hit: Hit | undefined) => {
    if (!hit) return;
    leave();
    void goToHit(state, hit);
  };
  const [isWaiting, wait] = useState(false);
  // Enter may come before the answer does. It counts only until the user types on, moves or leaves.
  useEffect(() => {
    if (!isWaiting || !(answer || error)) return;
    wait(false);
    choose(hits[0]);
  }, [isWaiting, answer, error]);

  function onKeyDown(event: KeyboardEvent) {
    const move = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (move) wait(false);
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
        : answer.partial
          ? "Only what this saved copy holds was searched."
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
          wait(false);
        }}
        onFocus={(event) => event.currentTarget.select()}
        onBlur={() => {
          activate(undefined);
          wait(false);
        }}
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
