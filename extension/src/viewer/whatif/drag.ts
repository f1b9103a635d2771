/** A move of fewer pixels is a click. */
const MIN_DRAG = 3;

/** Follows a press sideways, anywhere on the page. `move` gets pixels, a tenth as many with Shift. */
export function followDrag(press: PointerEvent, move: (pixels: number) => void): void {
  const root = (press.target as Element).closest(".nbtensor");
  const listeners = new AbortController();
  let [last, pixels, dragging] = [press.clientX, 0, false];

  function onMove(event: PointerEvent) {
    if (!event.buttons) return finish();
    dragging ||= Math.abs(event.clientX - press.clientX) > MIN_DRAG;
    if (!dragging || event.clientX === last) return;
    root?.toggleAttribute("data-dragging", true);
    pixels += (event.clientX - last) * (event.shiftKey ? 0.1 : 1);
    last = event.clientX;
    move(event.shiftKey ? pixels : Math.round(pixels));
  }

  function finish() {
    root?.removeAttribute("data-dragging");
    // Remove the listeners later, since `onClick` must still stop the click that ends the drag.
    setTimeout(() => listeners.abort());
  }

  function onClick(click: MouseEvent) {
    if (dragging) click.stopPropagation();
  }

  const options = { signal: listeners.signal, capture: true };
  window.addEventListener("pointermove", onMove, options);
  window.addEventListener("pointerup", finish, options);
  window.addEventListener("pointercancel", finish, options);
  window.addEventListener("click", onClick, options);
}
