// The cards of an answer.

import { scoreBars, series } from "./charts.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { detailsOf, isAllowed, pictureOf, titleOf } from "./items.js";
import { badge, button, once } from "./parts.js";
import { drawnParts, labelOf, ownParts, reasonsFor } from "./reasons.js";

const MOTION = { duration: 450, easing: "cubic-bezier(0.2, 0, 0, 1)" };

/**
 * Draws `items` in `list`. `fields` has the fields of items by id, and `decisive` names those that
 * the filter and the rules read. If the last answer had the same `subject`, cards show how they moved.
 */
export function showCards(list, { items, fields, decisive, catalogue, subject, onPick }) {
  const earlier = list.dataset.subject === subject ? [...list.children] : [];
  const before = new Map(
    earlier.map((card, place) => [card.dataset.id, { place, ...corner(card) }]),
  );
  const focused = [...list.children].findIndex((card) => card.contains(document.activeElement));
  const bar = scoreBars(items.map(drawnParts));
  const title = (id) => titleOf(id, fields[id], catalogue);
  const detail = ([name, text]) =>
    html(decisive.includes(name) ? "li.decisive" : "li", html("span", name), " ", text);

  const draw = (item, place) =>
    html(
      "li.card",
      { "data-id": item.id },
      html(
        "header",
        picture(fields[item.id]),
        button(
          html("span", title(item.id)),
          once(() => onPick(item.id)),
          { class: "title" },
        ),
        html("ul.details", detailsOf(fields[item.id], catalogue, decisive).map(detail)),
      ),
      html(
        "ul.reasons",
        reasonsFor(item, title).map((reason) => html("li", reason)),
      ),
      html(
        "div",
        html("div.score", bar(drawnParts(item)), html("b", format.fixed(item.score))),
        html("ul.legend", Object.entries(ownParts(item)).map(part), base(item)),
      ),
      html(
        "footer",
        html("b", `#${place + 1}`),
        before.size > 0 && movement(before.get(item.id)?.place - place),
        html("span.id.clipped", item.id),
      ),
    );

  fill(list, items.map(draw)).dataset.subject = subject;
  if (focused >= 0)
    (list.children[focused] ?? list.lastChild)
      ?.querySelector("button")
      .focus({ preventScroll: true });
  if (before.size && !matchMedia("(prefers-reduced-motion)").matches) {
    for (const card of list.children) slide(card, before.get(card.dataset.id));
  }
}

function picture(fields) {
  const url = pictureOf(fields);
  const onerror = ({ target }) => target.remove();
  return url && isAllowed(url) && html("img", { loading: "lazy", src: url, alt: "", onerror });
}

const corner = (element) => ({ x: element.offsetLeft, y: element.offsetTop });

const part = ([name, value]) =>
  series(name, html("li", html("span.clipped", labelOf(name)), html("span", format.signed(value))));

/** It has no bar, since it decides nothing. It is listed so that the figures add up to the score. */
const base = ({ parts }) =>
  parts?.base != null &&
  html("li.base", html("span.clipped", "Base"), html("span", format.signed(parts.base)));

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
