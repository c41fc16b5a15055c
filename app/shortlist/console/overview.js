// Overview: the last minute, over all workers.

import { get } from "./api.js";
import { latencyChart, meter, rateChart } from "./charts.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { badge, empty, heading, legend, note, panel, tile } from "./parts.js";
import { sampleTraffic } from "./traffic.js";

const EVERY_MS = 2000;

export function overview(signal) {
  const [about, verdict, body] = [html("span"), html("div.verdict"), html("div.stack")];
  const figures = live(body, {
    signal,
    everyMs: EVERY_MS,
    load: () => Promise.all([get("v1/status"), get("v1/console/timeline")]),
    show([status, seconds]) {
      fill(about, serving(status));
      fill(verdict, judgement(status.latency));
      fill(body, tiles(status), status.latency.count ? charts(status.latency, seconds) : idle());
    },
  });
  return [
    heading("Overview", about, html("div.actions", verdict, sampleTraffic(signal))),
    figures.element,
  ];
}

const idle = () =>
  html(
    "div.panel",
    empty(
      "No answers in the last minute",
      "Latency appears here as soon as there is traffic. The button above sends half a minute of it.",
    ),
  );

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
