// Why an item is in an answer, in plain words, and what each part of its score means.

import { series } from "./charts.js";
import { html } from "./dom.js";
import { note, panel } from "./parts.js";

const NOTABLE = 0.05;
const MAX_REASONS = 3;

/** For each part of a score: its label, its meaning, and what to say when it lifts an item. */
const PARTS = {
  ann: [
    "Taste",
    "How well the model thinks that it fits the history or the item.",
    "A close match, by the model",
  ],
  related: [
    "Related",
    "How often other users chose it along with these items.",
    "Often chosen with these items",
  ],
  popular: ["Popularity", "How many users it has had.", "Popular"],
  trending: ["Trend", "How many users it has had lately.", "Trending"],
  fresh: ["Newness", "How lately it was added.", "Newly added"],
  following: [
    "Followed",
    "Whether it is by a brand or author that the user follows.",
    "By someone the user follows",
  ],
  again: ["Repeat", "How often and how lately the user has had it.", "The user has had it before"],
  ranker: [
    "Click model",
    "The score of your ranker, which re-scores the best candidates.",
    "Likely to be clicked",
  ],
  boost: ["Boost", "What the scenario's boost rules added or took away.", null],
  base: ["Base", "The starting score, which all items of this answer share.", null],
};
const PLACEMENTS = {
  pin: "Pinned by the scenario",
  explore: "Placed by exploration, since it has seldom been shown",
  fill: "A popular item that fills the page, since the sources had too few",
};

const part = (name) =>
  Object.hasOwn(PARTS, name) ? PARTS[name] : [name, "A source of your own.", `Proposed by ${name}`];

export const labelOf = (name) => part(name)[0];

/** `titles` are those of the items that did most for it. */
export function reasonsFor({ sources, parts = {} }, titles) {
  const placed = Object.keys(PLACEMENTS).filter((name) => sources.includes(name));
  if (placed.length) return placed.map((name) => PLACEMENTS[name]);
  const lifting = Object.keys(parts)
    .filter((name) => parts[name] > NOTABLE && [...sources, "ranker"].includes(name))
    .sort((one, other) => parts[other] - parts[one]);
  return [
    parts.boost && `${parts.boost > 0 ? "Boosted" : "Lowered"} by the scenario`,
    ...(lifting.length ? lifting : sources).map((name) => part(name)[2]),
  ]
    .filter(Boolean)
    .slice(0, MAX_REASONS);
}

const SCORES =
  "A score is the sum of its parts, and compares only within one answer. " +
  "On each bar, gains lie to the right of the mark, and losses to the left.";

/** What the parts with these names mean. */
export function glossary(names) {
  const entry = (name) =>
    series(name, html("li", html("b", labelOf(name)), ` (${name}): ${part(name)[1]}`));
  return panel(
    "What the scores mean",
    null,
    note(SCORES),
    html("ul.legend.glossary", names.map(entry)),
  );
}
