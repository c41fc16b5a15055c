// Items, as the cards of an answer and as lines of a list.

import { scoreBars, series } from "./charts.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { badge } from "./parts.js";

const DETAILS = 3;
const SHORT_NAME = "following".length;
const MOTION = { duration: 450, easing: "cubic-bezier(0.2, 0, 0, 1)" };

/** The attributes that a card shows: the title, then the first few texts and numbers. */
export function shownFields({ fields, title }) {
  const isDetail = (name) => name !== "id" && name !== title && /text|number/.test(fields[name]);
  return [title, ...Object.keys(fields).filter(isDetail).slice(0, DETAILS)];
}

export const titleOf = (item, names) => item.fields?.[names[0]] || item.id;

export const detailsOf = (item, names) =>
  [item.id, ...names.slice(1).map((name) => item.fields?.[name])]
    .filter((detail) => detail != null)
    .join(" · ");

/** Draws an answer in `list`. Cards that were there already slide to their new places. */
export function showCards(list, items, names, onPick) {
  const before = new Map(
    [...list.children].map((card, place) => [card.dataset.id, { place, ...corner(card) }]),
  );
  const focused = [...list.children].findIndex((card) => card.contains(document.activeElement));
  const bar = scoreBars(items.map((item) => item.parts));

  const draw = (item, place) =>
    html(
      "li.card",
      { "data-id": item.id },
      html(
        "header",
        html(
          "button.title",
          { type: "button", onclick: () => onPick(item.id) },
          html("span", titleOf(item, names)),
        ),
        html("p.note.clipped", detailsOf(item, names)),
      ),
      html("div.score", bar(item.parts), html("b", { title: "Score" }, format.fixed(item.score))),
      html("ul.legend", Object.entries(item.parts).map(part)),
      html(
        "footer",
        html("b", `#${place + 1}`),
        before.size > 0 && movement(before.get(item.id)?.place - place),
        html("span.sources", { title: "The sources that proposed it" }, item.sources.join(", ")),
      ),
    );

  fill(list, items.map(draw));
  if (focused >= 0)
    (list.children[focused] ?? list.lastChild)
      ?.querySelector("button")
      .focus({ preventScroll: true });
  if (before.size && !matchMedia("(prefers-reduced-motion)").matches) {
    for (const card of list.children) slide(card, before.get(card.dataset.id));
  }
}

const corner = (element) => ({ x: element.offsetLeft, y: element.offsetTop });

const part = ([name, value]) =>
  series(
    name,
    html(name.length > SHORT_NAME ? "li.wide" : "li", name, html("span", format.signed(value))),
  );

function movement(places) {
  if (Number.isNaN(places)) return badge("new", "good");
  return places !== 0 && (places > 0 ? badge(`↑ ${places}`, "good") : badge(`↓ ${-places}`));
}

function slide(card, from) {
  const to = corner(card);
  const start = from
    ? { translate: `${from.x - to.x}px ${from.y - to.y}px` }
    : { opacity: 0, scale: 0.96 };
  card.animate({ ...start, offset: 0 }, MOTION);
}
