// Try it: a request, and its answer beside the history that it came from.

import { address } from "./address.js";
import { get, post } from "./api.js";
import { valuesOf } from "./builder.js";
import { showCards } from "./cards.js";
import { controls, someUser } from "./controls.js";
import { fill, html } from "./dom.js";
import { fieldsIn, inWords, toConditions, toFilter } from "./filters.js";
import * as format from "./format.js";
import { historyPanel } from "./history.js";
import { isAllowed, pictureOf, titleOf } from "./items.js";
import { live } from "./live.js";
import { badge, button, empty, heading, note, panel, prose } from "./parts.js";
import { glossary } from "./reasons.js";
import { body, choose, chosen } from "./request.js";
import { snippets } from "./snippets.js";
import { state } from "./state.js";

const MAX_CARDS = 100; // A preview describes no more.
const MAX_OFFERS = 6;
const FLAGS = {
  cold_start: "Not personalised",
  exhausted: "No more are eligible",
  degraded: "Cut short for time",
};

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
  const [top, advice, rules, rest, meanings] = [
    html("div"),
    html("span"),
    html("div"),
    html("div.stack"),
    html("div"),
  ];
  const [facts, cards] = [html("p.facts", { role: "status" }), html("ol.cards")];
  const [catalogue, past, code] = [state(), historyPanel(signal), snippets()];
  let form;

  async function load() {
    catalogue.set(await get("v1/console/choices"));
    if (!address.value.query) {
      const user = await someUser();
      if (!address.value.query) choose({ user }, { replaces: true });
    }
    const [asked, sent] = [chosen(), body()];
    const { answer, request, items } = await post("v1/console/preview", sent);
    const misses = answer.items.length ? [] : await missesOf(sent.filter, catalogue.value.fields);
    // Its id and timings are left out, so that the same answer is not drawn twice.
    const { request_id, took_ms, explain, ...lasting } = answer;
    return {
      ...lasting,
      eligible: explain.search?.eligible,
      asked,
      request,
      fields: items,
      misses,
    };
  }

  function show(preview) {
    const { asked, request, fields } = preview;
    const [action, change] = CLICKS[request.intent] ?? CLICKS.other;
    const items = preview.items.slice(0, MAX_CARDS);
    const parts = [...new Set(items.flatMap((item) => Object.keys(item.parts ?? {})))];
    showCards(cards, {
      items,
      fields,
      decisive: decisiveFields(request),
      catalogue: catalogue.value,
      subject: JSON.stringify([asked.user, asked.seed[0], asked.query, asked.intent]),
      onPick: (id) => choose(change(id, chosen())),
    });
    fill(advice, `Click an answer to ${action}. Nothing is saved.`);
    fill(facts, factsOf(preview));
    fill(rules, rulesOf(request, catalogue.value.fields));
    fill(rest, remarks(preview));
    fill(
      meanings,
      parts.length > 0 && panel("What the scores mean", null, note(SCORES), glossary(parts)),
    );
    past.showTried((id) => titleOf(id, fields[id], catalogue.value));
    form.learn(fields);
  }

  const answers = live(
    html("div", html("header", html("h2", "Answers"), facts), rules, cards, rest),
    { signal, load, show },
  );
  catalogue.watch((latest) => fill(top, (form = controls(latest)).element), signal);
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

const SCORES =
  "A score is the sum of its parts, and compares only within one answer. " +
  "On each bar, gains lie to the right of the mark, and losses to the left.";

const decisiveFields = ({ filter, boost = [], cap = {} }) => [
  ...fieldsIn(filter),
  ...boost.flatMap((rule) => fieldsIn(rule.filter)),
  ...Object.keys(cap),
];

const factsOf = ({ flags, experiment, variant, items, eligible, release }) => [
  flags.map((flag) => badge(FLAGS[flag] ?? flag)),
  experiment && badge(`${experiment}: ${variant}`),
  html(
    "span.note",
    eligible == null
      ? format.plural(items.length, "item")
      : `${format.count(items.length)} of ${format.count(eligible)} eligible`,
    ` · release ${release}`,
  ),
];

/** All that narrowed or re-ordered the answer, whether the user, a scenario or a variant set it. */
function rulesOf({ filter = {}, cap = {}, boost = [], diversity, sources }, kinds) {
  const where = inWords(filter, kinds);
  const sentences = [
    where && `Only items where ${where}.`,
    sources && `Only from ${format.list(sources)}.`,
    ...Object.entries(cap).map(([field, most]) => `At most ${most} for each ${field}.`),
    ...boost.map((rule) => `Odds × ${rule.by} where ${inWords(rule.filter, kinds)}.`),
    diversity && "Re-ordered for variety, so scores may be out of order.",
  ].filter(Boolean);
  return sentences.length > 0 && html("p.note.rules", sentences.join(" "));
}

function remarks({ items, fields, misses, request }) {
  const blocked = Object.values(fields)
    .map(pictureOf)
    .find((url) => url && !isAllowed(url));
  const cause = request.query
    ? "Try other words, or a looser filter."
    : "Loosen the filter, or choose another scenario or user.";
  return [
    !items.length &&
      html("div.panel", misses.length ? misses.map(miss) : empty("No item is eligible", cause)),
    items.length > MAX_CARDS && note(`Only the first ${MAX_CARDS} are shown here.`),
    blocked &&
      note(prose(`To see these items' pictures, serve with \`--image-origin ${blocked.origin}\`.`)),
  ];
}

/** The values in a filter that no item has, each with some that could take its place. */
async function missesOf(filter = {}, kinds) {
  const conditions = toConditions(filter, kinds) ?? [];
  const check = async ([field, operator, value], place) => {
    if (operator !== "$eq" || typeof value !== "string") return [];
    const { counts = (await valuesOf(field)).counts ?? [] } = await valuesOf(field, value);
    if (counts[0]?.[0] === value) return [];
    const offer = ([other]) => [
      other,
      JSON.stringify(toFilter(conditions.with(place, [field, operator, other]), kinds)),
    ];
    return { field, value, offers: counts.slice(0, MAX_OFFERS).map(offer) };
  };
  return (await Promise.all(conditions.slice(0, MAX_OFFERS).map(check))).flat();
}

const miss = ({ field, value, offers }) =>
  empty(
    `No item has “${value}” as its ${field}`,
    "A value must match exactly, capitals too.",
    html(
      "div.actions",
      offers.map(([other, filter]) => button(other, () => choose({ filter }))),
    ),
  );
