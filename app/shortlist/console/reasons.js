// Why an item is in an answer, in plain words, and what each part of its score means.

import { series } from "./charts.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { note, panel } from "./parts.js";

const MAX_REASONS = 3;
const MAX_CAUSES = 2;
const [NOTABLE_LIFT, POORER_MATCH, DRAWN_LOSS] = [0.25, -64, -4];
const HAD_BEFORE = "The user has had it before";

/**
 * Each part of a score has a label and a meaning. `reason` is said of an item that its source
 * proposed. `link` says the same, of the items that led to it.
 */
const PARTS = {
  ann: {
    label: "Taste",
    meaning: "How well the learned model thinks that it fits the user's history, or the item.",
    reason: "A good fit, by the model",
    link: "For those who like",
  },
  related: {
    label: "Related",
    meaning: "How often other users chose it soon before or after the same items.",
    reason: "Other users chose it too",
    link: "Often chosen with",
  },
  basket: {
    label: "Basket",
    meaning: "How often it shared a basket or a visit with the items.",
    reason: "Often in the same basket",
    link: "Often bought with",
  },
  content: {
    label: "Content",
    meaning: "How much its text and fields resemble the item's.",
    reason: "Its details are alike",
    link: "Resembles",
  },
  query: {
    label: "Match",
    meaning:
      "How well it matches the search. A poorer match loses so much that it never passes a better one.",
  },
  popular: { label: "Popularity", meaning: "How many users it has had.", reason: "Popular" },
  trending: { label: "Trend", meaning: "How many users it has had lately.", reason: "Trending" },
  fresh: { label: "Age", meaning: "How long ago it appeared.", reason: "Among the newest" },
  following: {
    label: "Followed",
    meaning: "Whether it is by a brand or an author that the user follows.",
    reason: "By someone that the user follows",
  },
  history: {
    label: "History",
    meaning: "How often and how lately the user has had it, and how often its buyers return to it.",
    reason: HAD_BEFORE,
  },
  again: {
    label: "Bought",
    meaning: "How often and how lately the user bought it.",
    reason: HAD_BEFORE,
  },
  ranker: {
    label: "Click model",
    meaning: "The score of your ranker, which re-scores the best candidates.",
  },
  boost: { label: "Boost", meaning: "What the scenario's boost rules added or took away." },
};
const PLACEMENTS = {
  pin: "Pinned by the scenario",
  explore: "Placed by exploration, since it has seldom been shown",
  fill: "A popular item that fills the page, since the sources had too few",
};

const part = (name) =>
  Object.hasOwn(PARTS, name)
    ? PARTS[name]
    : { label: name, meaning: "A source of your own.", reason: `Proposed by ${name}` };

const placementsOf = ({ sources }) =>
  Object.keys(PLACEMENTS).flatMap((name) => (sources.includes(name) ? PLACEMENTS[name] : []));

export const labelOf = (name) => part(name).label;

/** The parts that tell an item from the others of its answer. */
export function ownParts({ parts: { base, ...own } = {} }) {
  return own;
}

/** A poorer match loses so much that, drawn in full, it would flatten every other bar. */
export function drawnParts(item) {
  const parts = ownParts(item);
  return isPoorerMatch(item) ? { ...parts, query: DRAWN_LOSS } : parts;
}

const isPoorerMatch = ({ parts }) => parts?.query < POORER_MATCH;

/** The strongest first. `titleOf` takes an item's id. */
export function reasonsFor(item, titleOf) {
  if (placementsOf(item).length) return placementsOf(item);
  const boost = item.parts?.boost;
  const reasons = [
    boost && `${boost > 0 ? "Boosted" : "Lowered"} by the scenario`,
    ...(item.sources.includes("query") ? searchReasons(item) : sourceReasons(item, titleOf)),
  ];
  return [...new Set(reasons)].filter(Boolean).slice(0, MAX_REASONS);
}

function sourceReasons({ id, sources, parts = {}, because = [] }, titleOf) {
  const ranked = sources.toSorted((one, other) => (parts[other] ?? 0) - (parts[one] ?? 0));
  const named = ranked.filter((name, place) => !place || parts[name] > 0).map(part);
  const causes = because.filter((cause) => cause !== id).slice(0, MAX_CAUSES);
  const linked = causes.length > 0 && named.find((own) => own.link);
  const titles = causes.map((cause, place) => [place > 0 && " and ", html("i", titleOf(cause))]);
  return named.map((own) => (own === linked ? [`${own.link} `, titles] : own.reason));
}

function searchReasons(item) {
  const { query, boost, ...others } = ownParts(item);
  const lifting = Object.keys(others).filter((name) => others[name] > NOTABLE_LIFT);
  lifting.sort((one, other) => others[other] - others[one]);
  return [
    isPoorerMatch(item) ? "Matches the search less well than the best" : "Matches the search",
    lifting.length > 0 && `Moved up by ${format.list(lifting.map(labelOf)).toLowerCase()}`,
  ];
}

/** What the parts of these items' scores mean. */
export function glossary(items) {
  const names = new Set(items.flatMap((item) => Object.keys(ownParts(item))));
  const base = items.find((item) => !placementsOf(item).length)?.parts?.base;
  const entry = (name) =>
    series(name, html("li", html("b", labelOf(name)), ` (${name}): ${part(name).meaning}`));
  const about = note(
    base
      ? `Each item starts from ${format.fixed(base)}, the score of an average candidate (base). ` +
          "Each part says how far one kind of evidence moved it up or down from there. "
      : "A score is the sum of its parts. ",
    "Scores compare only within one answer.",
  );
  const list = html("ul.legend.glossary", [...names].map(entry));
  return items.length > 0 && panel("What the scores mean", null, about, list);
}
