// The mode and the provider. They are always sent as they are shown, so no stored option can differ from them.

import { all, get, query } from "./api.js";
import { action, fill, h, select, whenChanged } from "./dom.js";
import { saved } from "./drafts.js";
import { MODES } from "./words.js";

/** `choose(change)` keeps a change, and then calls `show`. */
export class Choices {
  element = h(".row.choices");
  #choose;
  #shown;

  constructor(choose) {
    this.#choose = choose;
  }

  /** `setup` is the server's, and `chosen` is what the user has chosen. */
  show({ permission_mode, chain, providers }, chosen) {
    this.#shown = { permission_mode, chain, providers, alone: Boolean(chosen.provider), prefer: chosen.prefer, model: chosen.model };
    this.#draw(this.#shown);
  }

  get options() {
    const [mode, provider] = this.element.querySelectorAll("select");
    const prefer = provider?.value || null;
    return { permission_mode: mode?.value, prefer, model: prefer && prefer === this.#shown.prefer ? this.#shown.model : null };
  }

  #draw = whenChanged((shown) => this.#redraw(shown));

  #redraw({ permission_mode, chain, providers, alone, prefer }) {
    const routes = [...new Set([prefer, ...providers].filter(Boolean))].map((route) => [route, `${route} first`]);
    const usual = prefer ? "The agent's order" : alone ? `${chain[0]} alone` : chain.join(" → ");
    const field = (label, options, value, change) => {
      const element = select(label, options, value);
      const choose = () =>
        this.#choose(change(element.value || null)).catch((error) => {
          this.#redraw(this.#shown);
          throw error;
        });
      element.dataset.key = label;
      element.addEventListener("change", () => action(choose)());
      return element;
    };
    fill(
      this.element,
      field("Permission mode", Object.entries(MODES), permission_mode, (value) => ({ permission_mode: value })),
      providers.length > 1 && field("Provider", [["", usual], ...routes], prefer ?? "", (value) => ({ prefer: value, provider: null, model: null })),
    );
    this.element.dataset.mode = permission_mode;
  }
}

/** The agent and the choices for work that has no session yet. They wait in the browser, under `name`. */
export async function freshChoices(name, mode, changed) {
  const agents = await all("/agents");
  let chosen = saved.get(name) ?? {};
  const known = agents.some((each) => each.name === chosen.agent && !each.error);
  const agent = select("Agent", agents.map((each) => [each.name, `Agent: ${each.name}`]), known ? chosen.agent : "default");
  const choose = async (change) => {
    const wanted = { ...chosen, ...change, agent: agent.value };
    const setup = await get(query("/setup", { agent: agent.value, mode }));
    if (wanted.agent !== agent.value) return;
    if (!setup.providers.includes(wanted.prefer)) wanted.prefer = null;
    saved.set(name, (chosen = wanted));
    choices.show({ ...setup, permission_mode: chosen.permission_mode ?? setup.permission_mode }, chosen);
    changed(setup, agents.find((each) => each.name === agent.value), chosen);
  };
  const choices = new Choices(choose);
  const chooseAgent = () =>
    choose({}).catch((error) => {
      agent.value = chosen.agent;
      throw error;
    });
  agent.addEventListener("change", () => action(chooseAgent)());
  return {
    controls: [agents.length > 1 && agent, choices.element],
    load: () => choose({}),
    commands: () => get(query("/commands", { agent: agent.value, mode })),
    read: () => ({ agent: agent.value, options: choices.options, chosen: { permission_mode: chosen.permission_mode, prefer: chosen.prefer } }),
  };
}
