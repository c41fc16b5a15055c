// Try it: a request, and its answer beside the history. The request is kept in the address.

import { get, latestOnly, post } from "./api.js";
import { showCards, shownFields } from "./cards.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { basis } from "./history.js";
import { alert, badge, button, empty, heading, note, panel } from "./parts.js";
import { itemSearch } from "./search.js";
import { snippets } from "./snippets.js";

const K = 12;

export async function tryIt({ signal, query }) {
  const choices = await get("v1/console/choices");
  const names = shownFields(choices);
  const state = query.size ? stateOf(query) : { ...stateOf(query), user: await someUser() };
  const [trouble, past, nothing, cards] = [html("div"), html("div"), html("div"), html("ol.cards")];
  const facts = html("p.facts", { role: "status" });
  const code = snippets();
  const board = html(
    "div.board",
    panel("History", note("Newest first"), past),
    html(
      "section",
      { "aria-label": "Answers" },
      html("header", html("h2", "Answers"), facts),
      cards,
      nothing,
    ),
  );

  async function ask() {
    const request = requestOf(state, names);
    const answer = post("v1/console/preview", { ...request, explain: true });
    return [request, ...(await Promise.all([answer, basis(state, names, change)]))];
  }

  function show([request, answer, lines]) {
    const hadFocus = past.contains(document.activeElement);
    board.inert = code.element.inert = false;
    fill(trouble);
    fill(past, lines);
    fill(facts, factsOf(answer));
    fill(nothing, !answer.items.length && noItems());
    showCards(cards, answer.items, names, (id) => change({ history: [...state.history, id] }));
    code.show(request);
    if (hadFocus) board.querySelector("button")?.focus({ preventScroll: true });
  }

  function fail(error) {
    board.inert = code.element.inert = true;
    fill(trouble, alert(error.message));
  }

  const refresh = latestOnly(ask, show, fail);

  function change(fields) {
    Object.assign(state, fields);
    if (!signal.aborted) history.replaceState(null, "", `#try?${queryOf(state)}`);
    return refresh();
  }

  await change({});
  return [
    heading("Try it", "Click an answer to see what would come next. Nothing here is saved."),
    controls(state, choices, change, fail),
    trouble,
    board,
    code.element,
  ];
}

function controls(state, choices, change, fail) {
  const text = (name, placeholder, onchange) =>
    html("input", {
      name,
      value: state[name],
      placeholder,
      autocomplete: "off",
      spellcheck: "false",
      onchange,
    });
  const become = (id, seed = "") => change({ user: (user.value = id), seed, history: [] });
  const user = text("user", "A new visitor", () => become(user.value, state.seed));
  const filter = text("filter", exampleFilter(choices.fields), () =>
    change({ filter: filter.value }),
  );
  const scenario = html(
    "select",
    { onchange: () => change({ scenario: scenario.value }) },
    html("option", { value: "" }, "Defaults"),
    choices.scenarios.map((name) => html("option", name)),
  );
  scenario.value = state.scenario;
  return html(
    "div.panel.controls",
    html(
      "div.joined",
      html("label", "User", user),
      button("Random", () => someUser().then(become, fail)),
    ),
    itemSearch(shownFields(choices), (id) => become("", id)),
    html("label", "Scenario", scenario),
    html("label", "Filter", filter),
  );
}

const someUser = async () => (await get("v1/sample")).users[0] ?? "";

function exampleFilter(fields) {
  const number = Object.keys(fields).find((name) => fields[name] === "number");
  return number ? `{${JSON.stringify(number)}: {"$lte": 50}}` : '{"id": {"$ne": "…"}}';
}

const stateOf = (query) => ({
  ...Object.fromEntries(
    ["user", "seed", "scenario", "filter"].map((name) => [name, query.get(name) ?? ""]),
  ),
  history: query.getAll("history"),
});

/** `user` stays even when it is empty, since an address with nothing in it picks one at random. */
function queryOf(state) {
  const pairs = Object.entries(state).flatMap(([name, value]) =>
    [value].flat().map((entry) => [name, entry]),
  );
  return new URLSearchParams(pairs.filter(([name, value]) => value || name === "user"));
}

function requestOf(state, fields) {
  const request = Object.fromEntries(Object.entries(state).filter(([, value]) => value.length));
  try {
    request.filter &&= JSON.parse(request.filter);
  } catch (error) {
    throw new Error(`The filter is not valid JSON: ${error.message}`);
  }
  return { ...request, k: K, fields };
}

const factsOf = ({ flags, experiment, variant, items, explain, release }) => [
  flags.map((flag) => badge(flag.replace("_", " "))),
  experiment && badge(`${experiment}: ${variant}`),
  html(
    "span.note",
    explain.search
      ? `${items.length} of ${format.count(explain.search.eligible)} eligible`
      : format.plural(items.length, "item"),
    ` · release ${release}`,
  ),
];

const noItems = () =>
  html(
    "div.panel",
    empty("No item is eligible", "Loosen the filter, or choose another scenario or user."),
  );
