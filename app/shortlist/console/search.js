// The box that finds an item by its title or id.

import { get, latestOnly } from "./api.js";
import { detailsOf, titleOf } from "./cards.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { alert, button, note } from "./parts.js";

const PAUSE_MS = 150;

export function itemSearch(names, onPick) {
  const input = html("input", {
    type: "search",
    placeholder: "Search by title or id",
    autocomplete: "off",
    oninput,
  });
  const results = html("div.results", {
    "aria-live": "polite",
    onmousedown: (event) => event.preventDefault(),
  });
  const search = latestOnly(
    async (text, start = 0, isMore = false) =>
      text && { text, isMore, ...(await get("v1/console/items", { text, start })) },
    show,
    (error) => fill(results, alert(error.message)),
  );
  let pause, shownFor;

  function oninput() {
    clearTimeout(pause);
    pause = setTimeout(() => search(input.value.trim()), PAUSE_MS);
  }

  function close() {
    input.value = "";
    input.focus();
    search("");
  }

  function show(found) {
    if (!found) return fill(results);
    const { text, isMore, items, next, rows } = found;
    shownFor = text;
    if (!items.length && next < rows) {
      if (input.isConnected) search(text, next, isMore);
      return fill(results, note(`Searching… ${format.count(next)} of ${format.count(rows)}`));
    }
    const match = (item) =>
      button(
        [
          html("span.clipped", titleOf(item, names)),
          html("span.note.clipped", detailsOf(item, names)),
        ],
        () => {
          close();
          onPick(item.id);
        },
      );
    const goOn = () => {
      input.focus();
      search(text, next, true);
    };
    fill(
      results,
      items.map(match),
      !items.length && note(isMore ? "No other item matches." : "No item matches."),
      next < rows && button(html("span.note", "More…"), goOn),
    );
  }

  function onkeydown(event) {
    const stops = [input, ...results.querySelectorAll("button")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) stops[stops.indexOf(event.target) + step]?.focus();
    else if (event.key === "Escape") close();
    else if (event.key === "Enter" && event.target === input && shownFor === input.value.trim())
      stops[1]?.click();
    else return;
    event.preventDefault();
  }

  return html("div.search", { onkeydown }, html("label", "Similar to", input), results);
}
