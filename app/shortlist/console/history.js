// What an answer was based on: the items on screen, the clicks being tried, and the stored events.

import { address } from "./address.js";
import { get } from "./api.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { button, empty, note, once, panel } from "./parts.js";
import { choose, chosen } from "./request.js";

const FIRST_EVENTS = 15;
const MORE_EVENTS = 50;
const MAX_EVENTS = 10_000;

/** `showTried` takes a function from an item's id to its title. */
export function historyPanel(signal) {
  const [tried, stored] = [html("ol.history"), html("div")];
  const start = () => ({ user: chosen().user, count: FIRST_EVENTS, others: false });
  let asked = start();

  const events = live(stored, {
    signal,
    load: async () => [asked, asked.user && (await get("v1/console/history", asked))],
    show: ([shown, past]) =>
      keepingFocus(stored, past ? storedLines(past, shown, ask) : nobody(shown)),
  });

  function ask(changes) {
    asked = { ...asked, ...changes };
    events.refresh();
  }

  function showTried(titleOf) {
    const lines = (name, about) =>
      chosen()[name].map((id, place, ids) => {
        const remove = once(() => choose({ [name]: ids.toSpliced(place, 1) }));
        const label = { class: "remove", "aria-label": `Remove ${titleOf(id)}` };
        return html("li.tried", entry(titleOf(id), about), button("×", remove, label));
      });
    keepingFocus(tried, [
      lines("seed", "on screen"),
      lines("history", "tried, not saved").reverse(),
    ]);
  }

  address.watch(() => chosen().user !== asked.user && ask(start()), signal);
  return { element: panel("History", note("Newest first"), tried, events.element), showTried };
}

/** The button that was pressed is drawn anew, so focus goes to the one in its place. */
function keepingFocus(element, content) {
  const buttons = () => [...element.querySelectorAll("button")];
  const place = buttons().indexOf(document.activeElement);
  fill(element, content);
  if (place >= 0) (buttons()[place] ?? buttons().at(-1))?.focus({ preventScroll: true });
}

const entry = (title, about) => html("div", html("p.title", html("span", title)), note(about));

const nobody = ({ user }) =>
  empty(user ? "An unknown user" : "No stored history", "This is how a new visitor starts.");

function storedLines({ lines, earlier, others }, asked, ask) {
  const otherTypes = Object.entries(others).map(
    ([type, count]) => `${format.count(count)} × ${type}`,
  );
  const showEarlier = () => ask({ count: Math.min(asked.count + MORE_EVENTS, MAX_EVENTS) });
  return [
    lines.length
      ? html("ol.history", runsOf(lines).map(storedLine))
      : note("No event shows an interest."),
    earlier > 0 &&
      button(`Show earlier (${format.count(earlier)})`, showEarlier, { class: "quiet" }),
    otherTypes.length > 0 &&
      html(
        "div.others",
        note(
          `Not taken as an interest: ${otherTypes.join(", ")}. `,
          "Impressions, low ratings and what was taken back never are.",
        ),
        button(asked.others ? "Hide these" : "Show these", () => ask({ others: !asked.others }), {
          class: "quiet",
        }),
      ),
  ];
}

/** Events in a row on one item and day, such as a view, a cart and a purchase, share a line. */
function runsOf(lines) {
  const key = ({ item, time, is_interest }) =>
    JSON.stringify([item, format.day(time), is_interest]);
  const runs = [];
  for (const line of lines) {
    if (runs.length && key(runs.at(-1)[0]) === key(line)) runs.at(-1).push(line);
    else runs.push([line]);
  }
  return runs;
}

function storedLine(run) {
  const [{ item, title, time, is_interest }] = run;
  const types = [...Map.groupBy(run.toReversed(), (line) => line.type)].map(([type, { length }]) =>
    length > 1 ? `${length} × ${type}` : type,
  );
  const about = [types.join(", "), time && ` · ${format.day(time)}`];
  return html(is_interest ? "li" : "li.other", entry(title || item, about));
}
