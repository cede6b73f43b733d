// The providers: which of them are in cooldown, and how much of each plan is left.

import { all, call } from "./api.js";
import { setTitle } from "./approvals.js";
import { badge, deliberate, h, table } from "./dom.js";
import { live } from "./live.js";
import { colour, duration, engine, moment } from "./words.js";

const WINDOWS = { five_hour: "5 hours", seven_day: "7 days" };

export async function refreshProviders() {
  const providers = await all("/providers");
  providers.forEach(({ name }) => colour(name));
  const cooling = providers.filter(({ cooldown }) => cooldown).length;
  const mark = document.getElementById("cooldowns");
  mark.hidden = !cooling;
  mark.textContent = `${cooling} in cooldown`;
  return providers;
}

const until = (time) => duration(time - Date.now() / 1000);

function plan({ window, used_percent, resets, reported_at }) {
  const [left, name] = [Math.max(0, Math.round(100 - used_percent)), WINDOWS[window] ?? window.replaceAll("_", " ")];
  const meter = h(".progress", { role: "meter", "aria-label": `Left of ${name}`, "aria-valuenow": left }, h(`i.${left > 10 ? "completed" : "limit"}`, { style: { width: `${left}%` } }));
  return h(".quota", meter, h("small", `${left}% left of ${name}`, h("span.muted", resets && `, resets in ${resets}`, reported_at && [" (as of ", moment(reported_at), ")"])));
}

export async function providersView(signal) {
  const load = async () =>
    (await refreshProviders())
      .sort((a, b) => (a.position ?? 1e9) - (b.position ?? 1e9))
      .map((one) => ({
        ...one,
        left: one.cooldown && until(one.cooldown.until),
        quota: one.quota.map((window) => ({ ...window, resets: window.resets_at && until(window.resets_at) })),
      }));
  const draw = (providers, refresh) => {
    const row = ({ name, type, model, position, cooldown, left, quota }) => {
      const clear = () => call("DELETE", `/providers/${encodeURIComponent(name)}/cooldown`).then(refresh);
      const state = cooldown
        ? [badge("limit", cooldown.model ? `${cooldown.model} in cooldown` : "in cooldown"), ` ${left} more (${cooldown.kind})`, h("p.muted", cooldown.message)]
        : badge("completed", "no cooldown");
      return [String(position ?? ""), engine(name), type, model, quota.map(plan), state, cooldown && deliberate("Clear", name, clear)];
    };
    return table(["Order", "Provider", "Type", "Model", "Plan", "State", ">"], providers.map(row));
  };
  const { element } = await live(signal, load, draw, { seconds: 10 });
  const about = "A turn goes to the first provider in the default agent's order whose model is not in cooldown.";
  setTitle("Providers");
  return h(".report", h("h1", "Providers"), h("p.muted", about), element);
}
