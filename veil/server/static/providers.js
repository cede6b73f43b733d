// The providers, and which of them are resting.

import { all, call, poll } from "./api.js";
import { button, fill, h, table, whenChanged } from "./dom.js";
import { colour, duration, engine } from "./words.js";

export async function refreshProviders() {
  const providers = await all("/providers");
  providers.forEach(({ name }) => colour(name));
  const resting = providers.filter(({ cooldown }) => cooldown).length;
  const mark = document.getElementById("resting");
  mark.hidden = !resting;
  mark.textContent = `${resting} resting`;
  return providers;
}

export async function providersView(signal) {
  const body = h("div");
  const row = ({ name, type, model, position, cooldown, left }) => {
    const clear = () => call("DELETE", `/providers/${encodeURIComponent(name)}/cooldown`).then(refresh);
    const state = cooldown
      ? [h("span.badge.limit", "resting"), ` ${left} more (${cooldown.kind})`, h("p.muted", cooldown.message)]
      : h("span.badge.completed", "no cooldown");
    return [String(position ?? ""), engine(name), type, model, state, cooldown && button("Clear", clear, "", name)];
  };
  const draw = whenChanged((rows) => fill(body, table(["Order", "Provider", "Type", "Model", "State", ">"], rows.map(row))));
  const refresh = async () => {
    const providers = (await refreshProviders()).sort((a, b) => (a.position ?? 1e9) - (b.position ?? 1e9));
    draw(providers.map((one) => ({ ...one, left: one.cooldown && duration(one.cooldown.until - Date.now() / 1000) })));
  };
  await refresh();
  poll(signal, refresh, { seconds: 10 });
  const about = "A turn goes to the first provider in the default agent's order that is not resting.";
  return h(".report", h("h1", "Providers"), h("p.muted", about), body);
}
