// The list of sessions, and the search in it.

import { ignore, list, query } from "./api.js";
import { action, badge, button, composing, fill, h, whenChanged } from "./dom.js";
import { kept } from "./drafts.js";
import { activity, engine, folder, isFork, moment } from "./words.js";

const PAGE = 50;
const search = kept(document.getElementById("search"), "search");
const nav = document.getElementById("sessions");
let wanted = PAGE;
let [asked, drawn] = [0, 0];

export const searchedWords = () => search.value.trim();

export function openSession(sessionId) {
  location.hash = sessionId ? `#/sessions/${sessionId}` : "#/";
  refreshSessions().catch(ignore);
}

/** A session, or a search's match in one. */
function item(found) {
  const { session_id, title, status, provider, cwd, origin, excerpt, seq, updated_at } = found;
  const mark = status && status !== "completed" && badge(activity(found));
  const place = h("span.grow", folder(cwd ?? ""), isFork(origin) && " · fork");
  const facts = seq ? h("span.excerpt", excerpt) : [engine(provider), place, mark];
  return h(
    "a",
    { href: `#/sessions/${session_id}${seq ? `/${seq}` : ""}`, "data-key": session_id },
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

/** Those of batches, sub-agents and schedules are left to a search, and to the list of tasks. */
export async function refreshSessions() {
  const [mine, words] = [++asked, searchedWords()];
  let { items, more } = await list(query("/sessions", { top_level: true }), words ? 1000 : wanted);
  if (words) {
    // The server searches messages. A title that the user gave is in none of them.
    const found = await list(query("/search", { q: words }), wanted);
    const ids = new Set(found.items.map((match) => match.session_id));
    const named = ({ session_id, title }) => !ids.has(session_id) && title.toLowerCase().includes(words.toLowerCase());
    [items, more] = [[...items.filter(named).slice(0, wanted), ...found.items], found.more];
  }
  if (mine < drawn || words !== searchedWords()) return;
  drawn = mine;
  draw({ items, more, words });
}

export function markCurrent() {
  for (const link of document.querySelectorAll("#side nav a")) {
    link.ariaCurrent = location.hash.startsWith(link.hash.split("/", 3).join("/")) ? "page" : null;
  }
}

let typing;
search.addEventListener("input", () => {
  clearTimeout(typing);
  wanted = PAGE;
  typing = setTimeout(action(refreshSessions), 150);
});

/** The list may still be that of the words before. */
const openFirst = action(async () => {
  const words = searchedWords();
  await refreshSessions();
  if (words === searchedWords()) nav.querySelector("a")?.click();
});

for (const element of [search, nav]) {
  element.addEventListener("keydown", (event) => {
    if (composing(event)) return;
    const stops = [search, ...nav.querySelectorAll("a, button")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Enter" && event.target === search) openFirst();
    if (!step) return;
    event.preventDefault();
    stops[stops.indexOf(event.target) + step]?.focus();
  });
}
