// The controls of Try it. Each writes its part of the request to the address.

import { get } from "./api.js";
import { filterBuilder } from "./builder.js";
import { fill, html } from "./dom.js";
import { summaryOf, titleOf } from "./items.js";
import { alert, button, select, textBox } from "./parts.js";
import { latestOnly } from "./poll.js";
import { choose, chosen } from "./request.js";
import { suggestions } from "./suggestions.js";

const INTENTS = {
  "": "Default",
  next: "Next for the user",
  similar: "Similar to the item",
  together: "Goes with the items",
  again: "Buy again",
};

export const someUser = async () => (await get("v1/sample")).users[0] ?? "";

/** `show` makes them match the address, and `learn` takes an answer's items and intent. */
export function controls(catalogue) {
  const bound = (name) => ({ name, onchange: ({ target }) => choose({ [name]: target.value }) });
  const become = (user) => choose({ user, history: [] });
  const scenarios = [["", "Defaults"], ...catalogue.scenarios.map((name) => [name, name])];
  const inputs = {
    user: textBox({ placeholder: "A new visitor", onchange: ({ target }) => become(target.value) }),
    query: textBox({ ...bound("query"), type: "search", placeholder: "Any words" }),
    intent: select(Object.entries(INTENTS), "", bound("intent")),
    scenario: select(scenarios, "", bound("scenario")),
    k: textBox({ ...bound("k"), type: "number", min: 1, placeholder: "Default" }),
  };
  const filter = filterBuilder(catalogue.fields, (text) => choose({ filter: text }));
  const seed = seedBox(catalogue);
  const trouble = html("div.trouble");
  const pickUser = latestOnly(
    () => {
      fill(trouble);
      return someUser();
    },
    become,
    (error) => fill(trouble, alert(error.message)),
  );
  const more = button("", () => (more.ariaExpanded = more.ariaExpanded !== "true"), {
    class: "quiet more",
    "aria-expanded": "false",
  });
  let shown = {};

  function show() {
    const request = chosen();
    for (const [name, input] of Object.entries(inputs)) {
      if (request[name] !== shown[name]) input.value = request[name]; // Else it may be half typed.
    }
    shown = request;
    filter.show(request.filter);
    seed.show();
    const used = ["intent", "scenario", "k", "filter"].filter((name) => request[name]).length;
    fill(more, `Intent, scenario and filter${used ? ` (${used} set)` : ""}`);
  }

  show();
  const element = html(
    "div.panel.controls",
    html("div.joined", html("label", "User", inputs.user), button("Random", pickUser)),
    seed.element,
    html("label", "Search", inputs.query),
    more,
    html("label", "Intent", inputs.intent),
    html("label", "Scenario", inputs.scenario),
    html("label", "How many", inputs.k),
    filter.element,
    trouble,
  );
  return { element, show, learn: seed.learn };
}

/** The box that finds an item by its title or id, and then shows it. */
function seedBox(catalogue) {
  const input = textBox({ type: "search", placeholder: "Title or id" });
  const known = new Map();
  let [isTyping, isBasket] = [false, false];

  function show() {
    const titles = chosen().seed.map((id) => titleOf(id, known.get(id), catalogue));
    if (!isTyping) input.value = titles.join(", ");
  }

  function learn(items, intent) {
    isBasket = intent === "together";
    for (const [id, fields] of Object.entries(items)) known.set(id, fields);
    show();
  }

  async function find(text) {
    const found = isTyping && text ? await get("v1/console/items", { text }) : [];
    return found.map(([id, fields]) => ({
      id,
      fields,
      label: titleOf(id, fields, catalogue),
      detail: summaryOf(id, fields, catalogue),
    }));
  }

  function onPick({ id, fields }) {
    isTyping = false;
    choose({ seed: [...new Set([...(isBasket ? chosen().seed : []), id])] });
    known.set(id, fields);
    show();
    input.select();
  }

  input.addEventListener("focus", () => input.select());
  input.addEventListener("input", () => (isTyping = true));
  input.addEventListener("change", () => input.value || choose({ seed: [] }));
  input.addEventListener("search", () => input.value || choose({ seed: [] })); // The box's own ×.
  input.addEventListener("blur", () => {
    isTyping = false;
    show();
  });
  const list = suggestions(input, { find, onPick, mustPick: true });
  return { element: html("div.suggesting", html("label", "Item", input), list), show, learn };
}
