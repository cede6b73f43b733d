// Spend over time, as stacked bars by provider.

import { all } from "./api.js";
import { setTitle } from "./approvals.js";
import { action, empty, h, select, table } from "./dom.js";
import { live } from "./live.js";
import { colour, dollars, engine, short, tokens } from "./words.js";

const MEASURES = {
  cost: { of: (row) => row.usage.cost_usd ?? 0, show: dollars, total: cost },
  tokens: { of: (row) => tokens(row.usage), show: short, total: (rows) => exact(sum(rows, MEASURES.tokens.of)) },
};

const sum = (rows, of) => rows.reduce((total, row) => total + of(row), 0);
const exact = (number) => number.toLocaleString("en");
const priced = (row) => row.usage.cost_usd != null;

function cost(rows) {
  if (rows.length && !rows.some(priced)) return "unknown";
  const amount = (rows.some((row) => row.usage.estimated) ? "~" : "") + dollars(sum(rows, MEASURES.cost.of));
  return rows.every(priced) ? amount : `${amount} + unknown`;
}

/** ISO dates, ending today. Through a tunnel the server's today may be later than the browser's. */
function lastDays(count, latest) {
  const now = new Date();
  const end = Math.max(Date.UTC(now.getFullYear(), now.getMonth(), now.getDate()), Date.parse(latest));
  return Array.from({ length: count }, (_, index) => new Date(end - (count - 1 - index) * 864e5).toISOString().slice(0, 10));
}

/** The least round number that the axis can end at. */
function ceiling(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((step) => step * unit >= value * 0.9999);
}

function chart(rows, days, { of, show, total }) {
  const byDay = Map.groupBy(rows, (row) => row.day);
  const top = ceiling(Math.max(...[...byDay.values()].map((some) => sum(some, of))) || 1);
  const bar = (day) => {
    const shares = [...Map.groupBy(byDay.get(day) ?? [], (row) => row.provider)].sort(([a], [b]) => a.localeCompare(b));
    const label = [day, ...shares.map(([provider, some]) => `${provider}: ${total(some)}`)].join("\n");
    const piece = ([provider, some]) => h("i", { style: { ...colour(provider), height: `${(100 * sum(some, of)) / top}%` } });
    const attributes = shares.length ? { role: "img", tabindex: 0, "aria-label": label } : {};
    return h(".bar", attributes, shares.map(piece));
  };
  const dates = [days[0], days[days.length >> 1], days.at(-1)];
  const date = (day) => new Date(day).toLocaleDateString([], { month: "short", day: "numeric", timeZone: "UTC" });
  return h(
    "figure.chart",
    { "aria-label": "Spend by day" },
    h(".axis", [top, top / 2, 0].map((value) => h("span", show(value)))),
    h(".bars", days.map(bar)),
    h(".dates", dates.map((day) => h("span", date(day)))),
  );
}

function totals(rows, key, heading, name) {
  const line = ([value, some]) => [
    name(value),
    exact(sum(some, (row) => row.steps)),
    ...["input_tokens", "cached_tokens", "output_tokens"].map((key) => exact(sum(some, (row) => row.usage[key]))),
    cost(some),
  ];
  return table([heading, ">Steps", ">Tokens in", ">Of them cached", ">Tokens out", ">Cost"], [...Map.groupBy(rows, (row) => row[key])].map(line));
}

function figures(rows) {
  const figure = (label, value) => h(".figure", h("span.muted", label), h("strong", value));
  const [billed, covered] = [true, false].map((metered) => rows.filter((row) => row.metered === metered));
  return h(
    ".figures",
    figure("Billed by use", cost(billed)),
    covered.length > 0 && figure("Covered by subscriptions", cost(covered)),
    figure("Tokens", MEASURES.tokens.total(rows)),
  );
}

export async function usageView(signal) {
  const period = select("Period", [7, 30, 90].map((days) => [days, `${days} days`]), 30);
  const measure = select("Measure", [["cost", "Cost"], ["tokens", "Tokens"]]);
  let chosen = false;
  const load = async () => {
    const days = Number(period.value);
    const rows = await all(`/usage?days=${days}`);
    if (!chosen && rows.length) measure.value = sum(rows, MEASURES.cost.of) ? "cost" : "tokens";
    return { rows, days, by: measure.value };
  };
  const draw = ({ rows, days, by }) => {
    if (!rows.length) return empty("Nothing spent in this period", "Each step's tokens and cost show here.");
    return [
      figures(rows),
      by === "cost" && !rows.some(priced) ? empty("No price is known") : chart(rows, lastDays(days, rows.at(-1).day), MEASURES[by]),
      totals(rows, "provider", "Provider", engine),
      totals(rows, "agent", "Agent", String),
      rows.some((row) => row.usage.estimated) && h("p.muted", "A cost with ~ rests on the price of a similar model."),
    ];
  };
  const { element, refresh } = await live(signal, load, draw, { seconds: 3 });
  measure.addEventListener("change", () => (chosen = true));
  setTitle("Usage");
  return h(".report", h(".row", { onchange: () => action(refresh)() }, h("h1.grow", "Usage"), measure, period), element);
}
