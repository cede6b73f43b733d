// Parts of a view that stay current.

import { poll } from "./api.js";
import { button, fill, h, whenChanged } from "./dom.js";

/** `draw(value, refresh)` shows what `load(count)` gives. If that has `more`, a button asks for `step` more. */
export async function live(signal, load, draw, { step = 50, seconds = 2 } = {}) {
  const element = h("div");
  let [wanted, asked, shown] = [step, 0, 0];
  const showMore = () => {
    wanted += step;
    return refresh();
  };
  const show = whenChanged((value) => fill(element, draw(value, refresh), value.more && button("Show more", showMore, ".plain")));
  const refresh = async () => {
    const mine = ++asked;
    const value = await load(wanted);
    if (mine < shown) return;
    shown = mine;
    show(value);
  };
  await refresh();
  poll(signal, refresh, { seconds });
  return { element, refresh };
}
