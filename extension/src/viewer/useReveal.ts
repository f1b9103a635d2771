import type { RefObject } from "preact";
import { useLayoutEffect } from "preact/hooks";

/**
 * Lets `reveal` scroll a pane when its subject changes, and when the pane appears: a notebook renders
 * a viewer before it puts it on the page, and a pane with no size cannot scroll.
 */
export function useReveal<Pane extends HTMLElement>(
  pane: RefObject<Pane | null>,
  subject: unknown,
  reveal: (pane: Pane) => void,
): void {
  useLayoutEffect(() => {
    const element = pane.current;
    if (!element) return;
    let shown = false;
    // It is first called once the frame is laid out, so reading sizes costs no second layout.
    const observer = new ResizeObserver(() => {
      const wasShown = shown;
      shown = element.clientHeight > 0;
      if (shown && !wasShown) reveal(element);
    });
    observer.observe(element);
    return () => observer.disconnect();
  }, [subject]);
}
