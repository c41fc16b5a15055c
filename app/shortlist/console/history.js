// What an answer was based on: the item on screen, the clicks being tried, and the stored events.

import { record } from "./api.js";
import { titleOf } from "./cards.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { button, empty, note } from "./parts.js";

const SHOWN_EVENTS = 8;

/** `change` takes the fields of the request to replace. */
export async function basis({ user, seed, history }, names, change) {
  const person = user ? await record("users", user) : null;
  const events = person?.history ?? [];
  const forget = (place) => change({ history: history.toSpliced(place, 1) });
  const entries = [
    ...(seed ? [{ item: seed, about: "on screen", remove: () => change({ seed: "" }) }] : []),
    ...history
      .map((item, place) => ({ item, about: "tried, not saved", remove: () => forget(place) }))
      .reverse(),
    ...events.slice(-SHOWN_EVENTS).map(stored).reverse(),
  ];
  const ids = [...new Set(entries.map((entry) => entry.item))];
  const titles = new Map(
    await Promise.all(
      ids.map(async (id) => [id, titleOf((await record("items", id)) ?? { id }, names)]),
    ),
  );

  if (!entries.length) {
    const title = user && !person ? "An unknown user" : "No history";
    return empty(title, "This is what a new visitor gets. Click an answer to start a history.");
  }
  const line = ({ item, about, remove }) =>
    html(
      remove ? "li.tried" : "li",
      html("div", html("p.title", html("span", titles.get(item))), note(about)),
      remove && button("×", remove, { "aria-label": `Remove ${titles.get(item)}` }),
    );
  return [
    html("ol.history", entries.map(line)),
    events.length > SHOWN_EVENTS &&
      note(`and ${format.count(events.length - SHOWN_EVENTS)} earlier`),
  ];
}

const stored = ({ item, type, time }) => ({
  item,
  about: time ? `${type} · ${format.day(time)}` : type,
});
