// Overview: the last minute, over all workers.

import { get, post } from "./api.js";
import { latencyChart, meter, rateChart } from "./charts.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { alert, badge, button, empty, heading, legend, note, panel } from "./parts.js";

const REFRESH_MS = 2000;
const SAMPLE = { count: 600, pauseMs: 50 };

export async function overview({ signal }) {
  const [about, verdict, trouble, body] = [
    html("span"),
    html("div"),
    html("div"),
    html("div.stack"),
  ];
  const warn = (message = "") => {
    // Only on a change, or a screen reader would say it at every refresh.
    if (trouble.dataset.message !== message) fill(trouble, message && alert(message));
    trouble.dataset.message = message;
  };

  const idle = quiet(() => sendSample(signal).catch((error) => warn(error.message)));

  async function refresh() {
    const [status, seconds] = await Promise.all([get("v1/status"), get("v1/console/timeline")]);
    fill(about, serving(status));
    fill(verdict, judgement(status.latency));
    fill(body, tiles(status), status.latency.count > 0 && charts(status.latency, seconds));
    idle.hidden = status.latency.count > 0;
    body.classList.remove("stale");
    warn(status.load_error ?? "");
  }

  async function keepFresh() {
    if (signal.aborted) return;
    try {
      if (!document.hidden) await refresh();
    } catch (error) {
      body.classList.add("stale");
      fill(verdict);
      warn(`${error.message} These figures are the last that it gave.`);
    }
    setTimeout(keepFresh, REFRESH_MS);
  }

  await refresh();
  setTimeout(keepFresh, REFRESH_MS);
  return [heading("Overview", about, verdict), trouble, body, idle];
}

const serving = ({ release, items, users, index, device }) => [
  "Release ",
  html("b", release),
  ` · ${format.plural(items, "item")} · ${format.plural(users, "user")} · ${index.kind} search on ${device}`,
];

const judgement = ({ count, within_budget }) =>
  count > 0 && (within_budget ? badge("Within budget", "good") : badge("Over budget", "bad"));

function tiles({ latency, index }) {
  const { count, degraded, shed, live_recall } = latency;
  const share = (part, whole) => format.percent(whole ? part / whole : null);
  const tile = (name, figure, detail, isBad) =>
    html(isBad ? "div.bad" : "div", html("dt", name), html("dd", html("b", figure), note(detail)));
  return html(
    "dl.panel.tiles",
    tile("p50", format.ms(latency.p50_ms), "over the last minute"),
    tile(
      "p99",
      format.ms(latency.p99_ms),
      `budget ${format.ms(latency.budget_ms)}`,
      !latency.within_budget,
    ),
    tile(
      "Request rate",
      `${format.brief((count + shed) / 60)}/s`,
      `${format.count(count + shed)} in a minute`,
    ),
    tile(
      "Degraded",
      share(degraded, count),
      `${format.count(degraded)} cut short`,
      degraded > count / 100,
    ),
    tile("Shed", share(shed, count + shed), `${format.count(shed)} refused`, shed),
    tile(
      "Live recall",
      format.percent(live_recall),
      `target ${format.percent(index.recall_target)}`,
    ),
  );
}

function quiet(send) {
  const start = button("Send sample requests", async () => {
    start.disabled = true;
    await send();
    start.disabled = false;
  });
  const advice =
    "Latency appears here as soon as there is traffic. This page can send half a minute of it.";
  return html("div.panel", empty("No answers in the last minute", advice, start));
}

/** They name no user, so no experiment counts them. */
async function sendSample(signal) {
  const { items } = await get("v1/sample", { count: SAMPLE.count });
  for (let sent = 0; sent < SAMPLE.count && !signal.aborted; sent++) {
    await post("v1/retrieve", { history: items.slice(sent, sent + 3) });
    await new Promise((resolve) => setTimeout(resolve, SAMPLE.pauseMs));
  }
}

function charts(latency, seconds) {
  const percentiles = () => legend(["P50", "p50"], ["P99", "p99"]);
  const sources = Object.entries(latency.sources).map(([name, share]) =>
    row(name, meter(`${format.percent(share)} of items`, { [name]: share }), format.percent(share)),
  );
  return [
    panel(
      "Latency and rate",
      percentiles(),
      latencyChart(seconds, latency.budget_ms),
      rateChart(seconds),
    ),
    html(
      "div.columns",
      panel("Time by stage", percentiles(), timings(latency.stages)),
      html(
        "div.stack",
        panel("Time by scenario", percentiles(), timings(latency.scenarios)),
        panel("Sources", note("Share of items that each proposed"), html("dl.rows", sources)),
      ),
    ),
  ];
}

function timings(byName) {
  const measured = Object.entries(byName).filter(([, times]) => times.count);
  const longest = Math.max(...measured.map(([, times]) => times.p99_ms));
  const rows = measured.map(([name, { p50_ms, p99_ms }]) =>
    row(name, meter("p50 and p99", { P99: p99_ms / longest, P50: p50_ms / longest }), [
      format.brief(p50_ms),
      html("span.note", ` / ${format.ms(p99_ms)}`),
    ]),
  );
  return html("dl.rows", rows);
}

const row = (name, drawing, figure) => [html("dt", name), html("dd", drawing), html("dd", figure)];
