// The way in: the token, the view that the address names, and the keys.

import { ignore, poll, token } from "./api.js";
import { approvalsView, refreshRequests, setTitle } from "./approvals.js";
import { batchView } from "./batches.js";
import { changesView } from "./changes.js";
import { guardClicks } from "./clicks.js";
import { button, empty, fill, h, toast } from "./dom.js";
import { providersView, refreshProviders } from "./providers.js";
import { sessionView } from "./session.js";
import { markCurrent, refreshSessions, searchedWords } from "./sidebar.js";
import { startView } from "./start.js";
import { taskView } from "./task.js";
import { tasksView } from "./tasks.js";
import { usageView } from "./usage.js";

/** Each takes a signal that aborts when the user leaves it, and the rest of the address. */
const VIEWS = new Map([
  ["sessions", sessionView],
  ["changes", changesView],
  ["approvals", approvalsView],
  ["tasks", (signal, id) => (id ? taskView : tasksView)(signal, id)],
  ["batches", batchView],
  ["providers", providersView],
  ["usage", usageView],
]);
const WHY = {
  new: "Whoever can use this page can run commands as you, so each tab needs the token.",
  stale: "The server no longer takes this tab's token: it makes a new one each time it starts. What you typed is kept.",
};
const THEMES = ["system", "light", "dark"];

const byId = (id) => document.getElementById(id);
const main = document.querySelector("main");
let admitted = new AbortController();
let viewing = new AbortController();

function showMenu(open) {
  byId("menu").ariaExpanded = String(open);
  byId("app").classList.toggle("menu", open);
}

async function show() {
  viewing.abort();
  viewing = new AbortController();
  const signal = AbortSignal.any([viewing.signal, admitted.signal]);
  const [, name, ...rest] = location.hash.split("/");
  setTitle(null);
  toast("");
  showMenu(false);
  markCurrent();
  let view;
  try {
    view = await (VIEWS.get(name) ?? startView)(signal, ...rest.map(encodeURIComponent));
  } catch (error) {
    const title = { not_found: "Not found", settings: "Veil is not set up" }[error.kind] ?? "This cannot be shown";
    view = empty(title, h("span.text", error.message), button("Try again", show));
  }
  if (signal.aborted) return;
  fill(main, view);
  view.dispatchEvent(new Event("shown"));
  (main.querySelector(".composer textarea") ?? main).focus({ preventScroll: true });
}

async function enter() {
  admitted.abort();
  const { signal } = (admitted = new AbortController());
  await refreshProviders().catch(ignore); // first, so that their colours follow the settings
  if (signal.aborted) return;
  byId("login").hidden = true;
  byId("app").hidden = false;
  byId("token").value = "";
  refreshRequests().then(refreshSessions).catch(ignore);
  poll(signal, async () => searchedWords() || refreshSessions());
  poll(signal, refreshRequests, { always: true }); // for the tab's title
  // Seldom, since with no providers in the settings each request makes the server look for some.
  poll(signal, refreshProviders, { seconds: 30 });
  show();
}

function askForToken() {
  if (admitted.signal.aborted) return;
  admitted.abort();
  const typed = !byId("login").hidden;
  if (!typed) byId("why").textContent = token.get() ? WHY.stale : WHY.new;
  byId("app").hidden = true;
  byId("login").hidden = false;
  byId("refused").hidden = !typed;
  byId("token").select();
  byId("token").focus();
}

const tokenIn = (link) => new URLSearchParams(link.slice(link.indexOf("#") + 1)).get("token");

/** A link carries the token in its fragment, which no server sees. It is taken out of the history at once. */
function takeToken() {
  const given = tokenIn(location.hash);
  if (!given) return false;
  token.set(given);
  history.replaceState(null, "", "/#/");
  return true;
}

function setTheme(theme) {
  localStorage.setItem("theme", theme);
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = `Theme: ${theme}`;
}

addEventListener("hashchange", () => (takeToken() ? enter() : show()));
addEventListener("unauthorized", askForToken);
addEventListener("connection", ({ detail }) => detail === byId("offline").textContent || (byId("offline").textContent = detail));
addEventListener("keydown", (event) => {
  if (event.target.closest("input, textarea, select, dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "n") location.hash = "#/";
  else if (event.key === "/") {
    showMenu(true);
    byId("search").focus();
  } else return;
  event.preventDefault();
});
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(tokenIn(byId("token").value) ?? byId("token").value);
  enter();
});
byId("toast").addEventListener("click", () => toast(""));
byId("menu").addEventListener("click", () => showMenu(byId("menu").ariaExpanded !== "true"));
byId("side").addEventListener("click", (event) => event.target.closest("a") && showMenu(false));
byId("theme").addEventListener("click", () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
});

guardClicks();
setTheme(localStorage.getItem("theme") ?? "system");
takeToken();
if (token.get()) enter();
else askForToken();
