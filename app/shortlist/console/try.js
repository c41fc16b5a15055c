// Try it: a request, and its answer beside the history that it came from.

import { address } from "./address.js";
import { get, post } from "./api.js";
import { showCards } from "./cards.js";
import { controls, someUser } from "./controls.js";
import { fill, html } from "./dom.js";
import { fieldsIn } from "./filters.js";
import { historyPanel } from "./history.js";
import { titleOf } from "./items.js";
import { live } from "./live.js";
import { heading } from "./parts.js";
import { glossary } from "./reasons.js";
import { factsOf, MAX_CARDS, missesOf, remarks, rulesOf } from "./remarks.js";
import { body, choose, chosen } from "./request.js";
import { snippets } from "./snippets.js";
import { state } from "./state.js";

/** What a click on a card does, by intent: the advice to show, and the change to the request. */
const CLICKS = {
  similar: ["see what is similar to it", (id) => ({ seed: [id] })],
  together: ["add it to the basket", (id, { seed }) => ({ seed: [...new Set([...seed, id])] })],
  other: [
    "see what would come next",
    (id, { history }) => ({ history: history.at(-1) === id ? history : [...history, id] }),
  ],
};

export function tryIt(signal) {
  const [top, advice, meanings] = [html("div"), html("span"), html("div")];
  const [rules, cards, rest] = [html("div"), html("ol.cards"), html("div.stack")];
  const facts = html("p.facts", { role: "status" });
  const [catalogue, past, code] = [state(), historyPanel(signal), snippets()];
  let form;

  async function load() {
    catalogue.set(await get("v1/console/choices"));
    if (!address.value.query) {
      const user = await someUser();
      if (!address.value.query) choose({ user }, { replaces: true });
    }
    const [asked, sent] = [chosen(), body()];
    const { answer, request, intent, items } = await post("v1/console/preview", sent);
    const misses = answer.items.length ? [] : await missesOf(sent.filter, catalogue.value.fields);
    // Its id and timings are left out, so that the same answer is not drawn twice.
    const { request_id, took_ms, explain, ...lasting } = answer;
    return {
      ...lasting,
      eligible: explain.search?.eligible,
      asked,
      request,
      intent,
      fields: items,
      misses,
    };
  }

  function show(preview) {
    const { asked, request, intent, fields } = preview;
    const [action, change] = CLICKS[request.intent ?? intent] ?? CLICKS.other;
    const items = preview.items.slice(0, MAX_CARDS);
    showCards(cards, {
      items,
      fields,
      decisive: decisiveFields(request),
      catalogue: catalogue.value,
      subject: JSON.stringify([asked.user, asked.seed[0], asked.query, request.intent]),
      onPick: (id) => choose(change(id, chosen())),
    });
    fill(advice, `Click an answer to ${action}. Nothing is saved.`);
    fill(facts, factsOf(preview));
    fill(rules, rulesOf(preview, catalogue.value.fields));
    fill(rest, remarks(preview));
    fill(meanings, glossary(items));
    past.showTried((id) => titleOf(id, fields[id], catalogue.value));
    form.learn(fields, request.intent);
  }

  const answers = live(
    html("div", html("header", html("h2", "Answers"), facts), rules, cards, rest),
    { signal, load, show },
  );
  catalogue.watch((latest) => {
    form = controls(latest);
    fill(top, form.element);
  }, signal);
  address.watch(() => {
    form?.show();
    code.show();
    answers.refresh();
  }, signal);
  return [
    heading("Try it", advice),
    top,
    html("div.board", html("section", { "aria-label": "Answers" }, answers.element), past.element),
    meanings,
    code.element,
  ];
}

const decisiveFields = ({ filter, boost = [], cap = {} }) => [
  ...fieldsIn(filter),
  ...boost.flatMap((rule) => fieldsIn(rule.filter)),
  ...Object.keys(cap),
];
