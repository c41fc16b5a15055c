// Releases: their figures side by side, with promote and rollback.

import { get, post } from "./api.js";
import { intervals, meter } from "./charts.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { alert, badge, button, confirm, heading, note, notice, table } from "./parts.js";
import { refreshServer, server, whoServes } from "./server.js";

const PATH = "v1/console/releases";
const EVERY_MS = 3000;
const TONES = { live: "good", previous: "plain", unreadable: "bad" };

export function releases(signal) {
  const [actions, refusal, body] = [html("div"), html("div"), html("div.panel")];
  const serving = html("div", { role: "status", tabindex: -1 });
  let [liveId, isChanging] = [null, false];

  const list = live(html("div.stack", serving, body), {
    signal,
    everyMs: EVERY_MS,
    isCostly: true,
    load: () => get(PATH),
    show: draw,
  });

  function draw(all) {
    const previous = all.find((release) => release.state === "previous");
    const rollBack = () =>
      change(`${PATH}/${previous.id}/rollback`, "Roll back", `Roll back to ${previous.id}?`);
    const promote = ({ id }) => change(`${PATH}/${id}/promote`, "Promote", `Make ${id} live?`);
    liveId = all.find(isLive)?.id;
    fill(actions, previous && button(`Roll back to ${previous.id}`, rollBack));
    fill(body, comparison(all.toReversed(), promote));
    drawServing();
  }

  /** It goes by what each worker reports, since a call reaches only one of them. */
  function drawServing() {
    const { workers } = server.value;
    const isSettled = !isChanging && workers.every((worker) => worker.release === liveId);
    const waiting = isChanging
      ? "Checking its files and loading it…"
      : `Waiting for every worker to take up ${liveId}…`;
    const text = isSettled ? `${format.capitalised(whoServes(workers))}.` : waiting;
    if (liveId && text !== serving.textContent) fill(serving, notice(text, isSettled && "good"));
    body.inert = actions.inert = isChanging;
  }

  async function change(path, action, question) {
    const consequence =
      "Every server on this home switches as soon as it has loaded it. Writes are kept.";
    if (!(await confirm(question, consequence, action))) return;
    isChanging = true;
    fill(refusal);
    drawServing();
    serving.focus();
    try {
      list.take(await post(path));
    } catch (error) {
      fill(refusal, alert(error.message));
    }
    await Promise.all([list.refresh(), refreshServer()]);
    isChanging = false;
    drawServing();
  }

  server.watch(drawServing, signal);
  return [
    heading(
      "Releases",
      "Newest first, with the figures that each measured as it was built.",
      actions,
    ),
    refusal,
    list.element,
    note(
      "Quality is on events that the release had not learned from, which differ from build to build. ",
      "Its 95% margins are the widest that so many users allow. Index recall is against an exact search.",
    ),
  ];
}

const isLive = (release) => release.state.startsWith("live");

function comparison(all, promote) {
  const current = all.find(isLive);
  const quality = (name, remark = () => null) => {
    const estimate = ({ quality, margins }) =>
      quality && {
        value: quality[name],
        low: Math.max(quality[name] - margins[name], 0),
        high: Math.min(quality[name] + margins[name], 1),
      };
    const draw = intervals(all.map(estimate), (value) => format.fixed(value, 3));
    return (release) =>
      release.quality
        ? html(
            "div",
            draw(estimate(release)),
            note(againstLive(release, current, name)),
            remark(release),
          )
        : html("span.note", "Not measured");
  };
  const popular = ({ quality }) =>
    note(`Popularity alone: ${format.fixed(quality.popular_ndcg_at_10, 3)}`);
  const action = (release) =>
    /live|unreadable/.test(release.state)
      ? null
      : button("Promote", () => promote(release), { "aria-label": `Promote ${release.id}` });
  const columns = {
    Release: identity,
    "NDCG@10": quality("ndcg_at_10", popular),
    "Recall@100": quality("recall_at_100"),
    "Index recall": indexRecall,
    "": action,
  };
  return table(columns, all);
}

function againstLive(release, current, name) {
  if (release === current || !current?.quality) return null;
  if (release.quality.split !== current.quality.split) return "Tested in another way than live";
  const change = release.quality[name] - current.quality[name];
  if (Math.abs(change) <= Math.hypot(release.margins[name], current.margins[name]))
    return "No clear difference from live";
  return change > 0 ? "Higher than live" : "Lower than live";
}

const identity = ({ id, state, created, origin, index }) => [
  html(
    "p.name",
    html("b", id),
    state.match(/\w+/g)?.map((word) => badge(word, TONES[word])),
  ),
  created && note(`${format.moment(created)} · ${origin} · ${index}`),
];

function indexRecall({ recall }) {
  if (recall == null) return html("span.note", "Not measured");
  const figure = format.fixed(recall, 3);
  return html("div", html("p.figure", html("b", figure)), meter(figure, { P50: recall }));
}
