// The way in: the token, the view that the address names, and the keys.

import { poll, token } from "./api.js";
import { approvalsView, refreshApprovals } from "./approvals.js";
import { button, empty, fill, h } from "./dom.js";
import { providersView, refreshProviders } from "./providers.js";
import { newSessionView, sessionView } from "./session.js";
import { markCurrent, refreshSessions } from "./sidebar.js";
import { batchView, tasksView } from "./tasks.js";
import { usageView } from "./usage.js";

const VIEWS = new Map([
  ["sessions", sessionView],
  ["approvals", approvalsView],
  ["tasks", tasksView],
  ["batches", batchView],
  ["providers", providersView],
  ["usage", usageView],
]);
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
  const [, name, id = ""] = location.hash.split("/");
  document.title = "Veil";
  showMenu(false);
  markCurrent();
  let view;
  try {
    view = await (VIEWS.get(name) ?? newSessionView)(signal, encodeURIComponent(id));
  } catch (error) {
    const title = { not_found: "Not found", settings: "Veil is not set up" }[error.kind] ?? "This cannot be shown";
    view = empty(title, h("span.text", error.message), button("Try again", show));
  }
  if (signal.aborted) return;
  fill(main, view);
  (main.querySelector(".composer textarea") ?? main).focus({ preventScroll: true });
}

async function enter() {
  admitted.abort();
  const { signal } = (admitted = new AbortController());
  await refreshProviders().catch(() => {}); // first, so that their colours follow the settings
  if (signal.aborted) return;
  byId("login").hidden = true;
  byId("app").hidden = false;
  const refresh = async () => {
    await Promise.all([refreshSessions(), refreshApprovals()]);
    byId("offline").replaceChildren();
  };
  poll(signal, refresh, { failed: (error) => (byId("offline").textContent = error.message) });
  // Seldom, since with no providers in the settings each request makes the server look for some.
  poll(signal, refreshProviders, { seconds: 30 });
  show();
}

function askForToken(refused) {
  admitted.abort();
  byId("app").hidden = true;
  byId("login").hidden = false;
  byId("refused").hidden = !refused;
  byId("token").select();
  byId("token").focus();
}

/** A link carries the token in its fragment, which no server sees. It is taken out of the history at once. */
function takeToken() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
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
addEventListener("unauthorized", () => askForToken(true));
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
  token.set(byId("token").value);
  enter();
});
byId("menu").addEventListener("click", () => showMenu(byId("menu").ariaExpanded !== "true"));
byId("side").addEventListener("click", (event) => event.target.closest("a") && showMenu(false));
byId("theme").addEventListener("click", () => {
  setTheme(THEMES[(THEMES.indexOf(document.documentElement.dataset.theme) + 1) % THEMES.length]);
});

setTheme(localStorage.getItem("theme") ?? "system");
takeToken();
if (token.get()) enter();
else askForToken(false);
