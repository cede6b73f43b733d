// Spend over time, as stacked bars by provider.

import { all } from "./api.js";
import { action, empty, fill, h, select, table } from "./dom.js";
import { colour, dollars, engine, short, tokens } from "./words.js";

const MEASURES = {
  cost: { of: (row) => row.usage.cost_usd ?? 0, show: dollars },
  tokens: { of: (row) => tokens(row.usage), show: short },
};

const sum = (rows, of) => rows.reduce((total, row) => total + of(row), 0);
const cost = (rows) => (rows.some((row) => row.usage.cost_usd != null) ? sum(rows, MEASURES.cost.of) : null);
const price = (rows) => dollars(cost(rows), rows.some((row) => row.usage.estimated));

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

function chart(rows, days, { of, show }) {
  const byDay = Map.groupBy(rows, (row) => row.day);
  const top = ceiling(Math.max(...[...byDay.values()].map((some) => sum(some, of))) || 1);
  const bar = (day) => {
    const shares = [...Map.groupBy(byDay.get(day) ?? [], (row) => row.provider)].sort(([a], [b]) => a.localeCompare(b));
    const label = [day, ...shares.map(([provider, some]) => `${provider}: ${show(sum(some, of))}`)].join("\n");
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
    sum(some, (row) => row.steps).toLocaleString("en"),
    short(sum(some, (row) => row.usage.input_tokens)),
    short(sum(some, (row) => row.usage.output_tokens)),
    price(some),
  ];
  return table([heading, ">Steps", ">Tokens in", ">Tokens out", ">Cost"], [...Map.groupBy(rows, (row) => row[key])].map(line));
}

function figures(rows) {
  const figure = (label, value) => h(".figure", h("span.muted", label), h("strong", value));
  const [billed, covered] = [true, false].map((metered) => rows.filter((row) => row.metered === metered));
  return h(
    ".figures",
    figure("Billed by use", billed.length ? price(billed) : dollars(0)),
    covered.length > 0 && figure("Covered by subscriptions", price(covered)),
    figure("Tokens", short(sum(rows, MEASURES.tokens.of))),
  );
}

export async function usageView() {
  const period = select("Period", [7, 30, 90].map((days) => [days, `${days} days`]), 30);
  const measure = select("Measure", [["cost", "Cost"], ["tokens", "Tokens"]]);
  const body = h("div");
  const draw = async (event) => {
    const rows = await all(`/usage?days=${period.value}`);
    if (!rows.length) return fill(body, empty("Nothing spent in this period", "Each step's tokens and cost show here."));
    if (!event && !cost(rows)) measure.value = "tokens";
    fill(
      body,
      figures(rows),
      chart(rows, lastDays(Number(period.value), rows.at(-1).day), MEASURES[measure.value]),
      totals(rows, "provider", "Provider", engine),
      totals(rows, "agent", "Agent", String),
      rows.some((row) => row.usage.cost_usd == null) && h("p.muted", "Costs leave out steps whose price is unknown."),
      rows.some((row) => row.usage.estimated) && h("p.muted", "~ is an estimate, by the price of a similar model."),
    );
  };
  await draw();
  return h(".report", h(".row", { onchange: action(draw) }, h("h1.grow", "Usage"), measure, period), body);
}
