// A text box that suggests as the user types. Focus stays in the box, as ARIA's combobox has it.

import { fill, html } from "./dom.js";
import { alert, note } from "./parts.js";
import { latestOnly } from "./poll.js";

const PAUSE_MS = 150;
let boxes = 0;

/**
 * Returns the list to put under `input`. `find` resolves a text to options, each with a `label` and
 * a `detail`. With `mustPick`, Enter takes the first option, since the text itself is of no use.
 */
export function suggestions(input, { find, onPick, mustPick = false }) {
  const id = `suggestions-${++boxes}`;
  const onmousedown = (event) => event.preventDefault();
  const list = html("div.suggestions", { id, role: "listbox", tabindex: -1, onmousedown });
  let [options, active, pause] = [[], -1];

  const search = latestOnly(
    async (text, picksFirst) => ({
      text,
      picksFirst,
      found: text === null ? [] : await find(text),
    }),
    ({ text, picksFirst, found }) => {
      if (picksFirst && found.length) return pick(found[0]);
      draw(found, text && !found.length && note("Nothing matches."));
    },
    (error) => draw([], alert(error.message)),
  );

  function draw(found, message) {
    const line = (option, place) =>
      html(
        "div",
        { id: `${id}-${place}`, role: "option", onclick: () => pick(option) },
        html("span.clipped", option.label),
        html("span.note.clipped", option.detail),
      );
    options = found;
    fill(list, found.map(line), message);
    input.ariaExpanded = found.length > 0;
    activate(-1);
  }

  function activate(place) {
    active = place;
    for (const other of options.keys()) list.children[other].ariaSelected = other === place;
    input.setAttribute("aria-activedescendant", place < 0 ? "" : `${id}-${place}`);
    list.children[place]?.scrollIntoView({ block: "nearest" });
  }

  function close() {
    clearTimeout(pause);
    search(null);
  }

  function pick(option) {
    close();
    onPick(option);
  }

  function searchSoon() {
    clearTimeout(pause);
    activate(-1);
    pause = setTimeout(() => search(input.value.trim()), PAUSE_MS);
  }

  function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) activate(Math.min(Math.max(active + step, -1), options.length - 1));
    else if (event.key === "Enter" && active >= 0) pick(options[active]);
    else if (event.key === "Enter" && mustPick) {
      clearTimeout(pause);
      return search(input.value.trim(), true);
    } else return void (/Enter|Escape/.test(event.key) && close());
    event.preventDefault();
  }

  Object.assign(input, { role: "combobox", ariaExpanded: false, ariaAutoComplete: "list" });
  input.setAttribute("aria-controls", id);
  input.addEventListener("input", searchSoon);
  input.addEventListener("focus", () => input.value || search(""));
  input.addEventListener("blur", close);
  input.addEventListener("keydown", onkeydown);
  return list;
}
