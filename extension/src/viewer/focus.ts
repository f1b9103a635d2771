/** Focuses the viewer that holds `part`. Otherwise key presses would go to the notebook. */
export function focusViewer(part: Element | null): void {
  part?.closest<HTMLElement>(".nbtensor")?.focus({ preventScroll: true });
}
