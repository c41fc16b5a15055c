// What Try it says around the cards: what shaped the answer, and why it is short or empty.

import { valuesOf } from "./builder.js";
import { html } from "./dom.js";
import { inWords, toConditions, toFilter } from "./filters.js";
import * as format from "./format.js";
import { isAllowed, pictureOf } from "./items.js";
import { badge, button, empty, note, prose } from "./parts.js";
import { choose } from "./request.js";

export const MAX_CARDS = 100; // A preview describes no more.
const MAX_OFFERS = 6;
const FLAGS = {
  cold_start: "Not personalised",
  exhausted: "No more are eligible",
  degraded: "Cut short for time",
};

export const factsOf = ({ flags, experiment, variant, items, eligible, release }) => [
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
export function rulesOf({ request, intent }, kinds) {
  const { filter = {}, cap = {}, boost = [], diversity, sources } = request;
  const isSearch = intent === "search";
  const lacksSeed =
    !isSearch && /similar|together/.test(request.intent) && intent !== request.intent;
  const where = inWords(filter, kinds);
  const sentences = [
    lacksSeed && "This intent needs an item. Until you pick one, the answer is what comes next.",
    isSearch && request.intent && "A search takes the place of the intent.",
    where && `Only items where ${where}.`,
    sources && `Only from ${format.list(sources)}.`,
    ...Object.entries(cap).map(([field, most]) => `At most ${most} for each ${field}.`),
    ...boost.map((rule) => `Odds × ${rule.by} where ${inWords(rule.filter, kinds)}.`),
    diversity && "Re-ordered for variety, so scores may be out of order.",
  ].filter(Boolean);
  return sentences.length > 0 && html("p.note.rules", sentences.join(" "));
}

export function remarks({ items, fields, misses, request }) {
  const blocked = Object.values(fields)
    .map(pictureOf)
    .find((url) => url && !isAllowed(url));
  const cause = request.query
    ? "Try other words, or a looser filter."
    : request.intent === "again"
      ? "This intent offers only what the user has bought."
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
export async function missesOf(filter = {}, kinds) {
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
    `No item has the value “${value}” in ${field}`,
    "A value must match exactly, capitals too.",
    html(
      "div.actions",
      offers.map(([other, filter]) => button(other, () => choose({ filter }))),
    ),
  );
