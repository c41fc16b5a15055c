// Releases: their figures side by side, with promote and rollback.

import { get, post } from "./api.js";
import { meter } from "./charts.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { alert, badge, button, confirm, heading, note, table } from "./parts.js";

const PATH = "v1/console/releases";
const TONES = { live: "good", previous: "plain", unreadable: "bad" };

export async function releases() {
  const [actions, body] = [html("div"), html("div.panel")];
  const outcome = html("div", { role: "status", tabindex: -1 });

  async function change(path, action, question) {
    const consequence =
      "Every server on this home switches as soon as it has loaded it. Writes are kept.";
    if (!(await confirm(question, consequence, action))) return;
    fill(outcome, html("p.notice", "Checking its files and loading it…")).focus();
    body.inert = actions.inert = true;
    try {
      const list = await post(path);
      const { release, load_error } = await get("v1/status");
      draw(list);
      const serving = `This server is serving ${release}.`;
      fill(outcome, load_error ? alert(`${serving} ${load_error}`) : html("p.notice", serving));
    } catch (error) {
      fill(outcome, alert(error.message));
    }
    body.inert = actions.inert = false;
  }

  function draw(list) {
    const previous = list.find((release) => release.state === "previous");
    const rollBack = () =>
      change(`${PATH}/${previous.id}/rollback`, "Roll back", `Roll back to ${previous.id}?`);
    const promote = ({ id }) => change(`${PATH}/${id}/promote`, "Promote", `Make ${id} live?`);
    fill(actions, previous && button(`Roll back to ${previous.id}`, rollBack));
    fill(body, comparison(list.toReversed(), promote));
  }

  draw(await get(PATH));
  return [
    heading(
      "Releases",
      "Newest first, with the figures that each measured as it was built.",
      actions,
    ),
    outcome,
    body,
    note(
      "Quality is on events that the release had not learned from, which differ from build to build. ",
      "The mark is what popularity alone scored on them. Index recall is against an exact search.",
    ),
  ];
}

function comparison(list, promote) {
  const best = Math.max(
    ...list.flatMap(({ quality }) =>
      quality ? [quality.ndcg_at_10, quality.popular_ndcg_at_10] : [],
    ),
  );
  const ndcg = ({ quality }) =>
    measure(quality?.ndcg_at_10, 1.1 * best, quality?.popular_ndcg_at_10);
  const action = (release) =>
    /live|unreadable/.test(release.state)
      ? null
      : button("Promote", () => promote(release), { "aria-label": `Promote ${release.id}` });
  const columns = {
    Release: identity,
    "NDCG@10": ndcg,
    "Recall@100": (release) => measure(release.quality?.recall_at_100, 1),
    "Index recall": (release) => measure(release.recall, 1),
    "": action,
  };
  return table(columns, list);
}

const identity = ({ id, state, created, origin, index }) => [
  html(
    "p.name",
    html("b", id),
    state.match(/\w+/g)?.map((word) => badge(word, TONES[word])),
  ),
  created && note(`${format.moment(created)} · ${origin} · ${index}`),
];

function measure(value, full, baseline) {
  if (value == null) return html("span.note", "Not measured");
  const figure = format.fixed(value, 3);
  const aside = baseline != null && html("span.note", `popular ${format.fixed(baseline, 3)}`);
  return html(
    "div",
    html("p.figure", html("b", figure), aside),
    meter(figure, { P50: value / full }, baseline / full),
  );
}
