// A click counts only if its button has stood in its place long enough to be seen.
//
// This covers the buttons with `data-acts`, which names what a click would do. A button that is drawn again in the
// same place, with the same name, is the same button. Keys are exempt: the focus never moves to one by itself.

export const SETTLE_MS = 500;
const SLACK_PIXELS = 3;

let places = new Map();
let timer;

const scrollOf = (element) => (element ? element.scrollTop + element.scrollLeft + scrollOf(element.parentElement) : 0);

/** A button that the user has moved, by scrolling, stays settled. */
function survey(byUser = false) {
  const [before, now] = [places, performance.now()];
  const found = [...document.querySelectorAll("[data-acts]")].map((button) => [button, button.getBoundingClientRect()]);
  places = new Map();
  clearTimeout(timer);
  let next = Infinity;
  for (const [button, { x, y }] of found) {
    const old = before.get(button.dataset.acts);
    const stayed = old && (byUser || Math.hypot(x - old.x, y - old.y) <= SLACK_PIXELS);
    const settles = stayed ? old.settles : now + SETTLE_MS;
    places.set(button.dataset.acts, { x, y, settles, scroll: scrollOf(button) });
    button.ariaDisabled = settles > now ? "true" : null;
    if (settles > now) next = Math.min(next, settles);
  }
  if (next < Infinity) timer = setTimeout(survey, next - now);
}

function check(event) {
  const button = event.target.closest("[data-acts]");
  if (!button || !event.detail) return;
  // A scroll is reported only at the next frame, and a click can come first.
  const last = places.get(button.dataset.acts);
  survey(last !== undefined && last.scroll !== scrollOf(button));
  if (event.detail === 1 && !button.ariaDisabled) return;
  event.preventDefault();
  event.stopPropagation();
}

export function guardClicks() {
  const changes = { subtree: true, childList: true, attributeFilter: ["hidden", "class", "open"] };
  new MutationObserver(() => survey()).observe(document.body, changes);
  addEventListener("click", check, { capture: true });
  addEventListener("scroll", () => survey(true), { capture: true, passive: true });
  addEventListener("resize", () => survey(true));
  document.addEventListener("visibilitychange", () => {
    places.clear();
    survey();
  });
}
