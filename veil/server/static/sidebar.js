// The list of sessions, and the search in it.

import { list } from "./api.js";
import { button, fill, h, toast, whenChanged } from "./dom.js";
import { engine, folder, moment } from "./words.js";

const PAGE = 50;
const search = document.getElementById("search");
const nav = document.getElementById("sessions");
let wanted = PAGE;
let asked = 0;

function item({ session_id, title, status, provider, cwd, excerpt, updated_at }) {
  const mark = status && status !== "completed" && h(`span.badge.${status}`, status);
  const facts = excerpt ? h("span.excerpt", excerpt) : [engine(provider), h("span.grow", folder(cwd)), mark];
  return h(
    "a",
    { href: `#/sessions/${session_id}`, "data-key": session_id },
    h(".row", h("span.title.grow", title || "New session"), moment(updated_at)),
    h(".row.facts", facts),
  );
}

const draw = whenChanged(({ items, more, words }) => {
  const showMore = () => {
    wanted += PAGE;
    return refreshSessions();
  };
  const none = h("p.muted", words ? "No session has these words." : "No sessions yet.");
  fill(nav, items.length ? items.map(item) : none, more && button("Show more", showMore, ".plain"));
  markCurrent();
});

export async function refreshSessions() {
  const [mine, words] = [++asked, search.value.trim()];
  let { items, more } = await list("/sessions", words ? 1000 : wanted);
  if (words) {
    // The server searches messages. A title that the user gave is in none of them.
    const found = await list(`/search?${new URLSearchParams({ q: words })}`, wanted);
    const ids = new Set(found.items.map((match) => match.session_id));
    const named = ({ session_id, title }) => !ids.has(session_id) && title.toLowerCase().includes(words.toLowerCase());
    [items, more] = [[...items.filter(named).slice(0, wanted), ...found.items], found.more];
  }
  if (mine === asked) draw({ items, more, words });
}

export function markCurrent() {
  for (const link of document.querySelectorAll("#side nav a")) {
    link.ariaCurrent = location.hash.startsWith(link.hash) ? "page" : null;
  }
}

let typing;
search.addEventListener("input", () => {
  clearTimeout(typing);
  wanted = PAGE;
  typing = setTimeout(() => refreshSessions().catch((error) => toast(error.message)), 150);
});

for (const element of [search, nav]) {
  element.addEventListener("keydown", (event) => {
    const stops = [search, ...nav.querySelectorAll("a, button")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Enter" && event.target === search) stops[1]?.click();
    if (!step) return;
    event.preventDefault();
    stops[stops.indexOf(event.target) + step]?.focus();
  });
}
