/** Gives the keys to the viewer around `part`, where they would otherwise fall to the notebook. */
export function focusViewer(part: Element | null): void {
  part?.closest<HTMLElement>(".nbtensor")?.focus({ preventScroll: true });
}
