import { useState } from "preact/hooks";

const IDLE = "Copy LaTeX";

async function copy(text: string): Promise<void> {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A server reached over plain HTTP has no clipboard API.
  const fill = (event: ClipboardEvent) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
    event.stopPropagation();
  };
  window.addEventListener("copy", fill, true);
  const copied = document.execCommand("copy");
  window.removeEventListener("copy", fill, true);
  if (!copied) throw new Error("The browser refused to copy");
}

export function CopyButton({ latex }: { latex: string }) {
  const [label, setLabel] = useState(IDLE);
  const reset = () => setLabel(IDLE);
  const onClick = () =>
    copy(latex).then(
      () => setLabel("Copied"),
      () => setLabel("Could not copy"),
    );
  return (
    <button type="button" class="nbt-copy" onClick={onClick} onPointerLeave={reset} onBlur={reset}>
      {label}
    </button>
  );
}
