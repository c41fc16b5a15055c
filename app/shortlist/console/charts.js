// Charts in SVG. Positions are percentages, so they fit any width and their text keeps its size.

import { html, svg } from "./dom.js";
import * as format from "./format.js";

// base.css colours these. The percentiles are in capitals, which no source's name can be.
const BUILT_IN =
  /^(P50|P99|ann|related|popular|trending|fresh|following|again|basket|content|history|query|fill|pin|explore|ranker|boost)$/;
const GOLDEN_RATIO = 0.618;
const hueOwners = [];

/** Marks an element as part of a named series, such as a source, which gives it a colour. */
export function series(name, element) {
  element.dataset.series = name;
  if (!BUILT_IN.test(name)) {
    element.classList.add("own");
    element.style.setProperty("--hue", hueOf(name));
  }
  return element;
}

/** The hue of a user's own source: by a hash of its name, or the next that no other has taken. */
function hueOf(name) {
  let slot = [...name].reduce((sum, letter) => sum + letter.charCodeAt(0), 0) % 8;
  while ((hueOwners[slot] ?? name) !== name) slot++;
  hueOwners[slot] = name;
  return 215 + 300 * ((slot * GOLDEN_RATIO) % 1); // Well spread, and never the teal of `ann`.
}

/** Colours an element as the series of that number, among those of one chart. */
export function numbered(number, element) {
  element.classList.add("numbered");
  element.style.setProperty("--hue", 180 + 360 * ((number * GOLDEN_RATIO) % 1));
  return element;
}

const percent = (share) => `${100 * share}%`;
const chart = (kind, label, ...marks) =>
  svg(`svg.chart.${kind}`, { role: "img", "aria-label": label }, marks);
const across = (kind, y) =>
  svg(`line.${kind}`, { x1: 0, x2: "100%", y1: percent(y), y2: percent(y) });
const upright = (kind, x) =>
  svg(`line.${kind}`, { x1: percent(x), x2: percent(x), y1: 0, y2: "100%" });
const level = (y, label) => [
  across("grid", y),
  svg("text.end", { x: -8, y: percent(y), dy: 4 }, label),
];
const span = (from, to, attributes) =>
  svg("rect", {
    x: percent(Math.min(from, to)),
    width: percent(Math.abs(to - from)),
    height: "100%",
    ...attributes,
  });
const below = (kind, x, label) => svg(`text.${kind}`, { x, y: "100%", dy: 18 }, label);

/** An unseen column that shows `text` under the pointer. */
function hint(from, to, text) {
  const column = span(from, to, { class: "hint" });
  column.append(svg("title", text));
  return column;
}

/** p50 and p99 for each second, on a logarithmic scale that holds the budget too. */
export function latencyChart(seconds, budget) {
  const times = [
    budget,
    ...seconds.flatMap((second) => (second.count ? [second.p50_ms, second.p99_ms] : [])),
  ];
  const low = Math.floor(Math.log10(Math.min(...times)));
  const high = Math.ceil(Math.log10(1.5 * Math.max(...times)));
  const x = (place) => (place + 0.5) / seconds.length;
  const y = (ms) => (high - Math.log10(ms)) / (high - low);
  const decades = Array.from({ length: high - low + 1 }, (_, step) => 10 ** (low + step));

  const line = (name) => {
    const points = seconds.map(
      (second, place) => second.count && `${x(place)} ${y(second[`${name}_ms`])}`,
    );
    // A quiet second breaks the line, and `h0` leaves a dot where one stands alone.
    const steps = points.map((point, place) =>
      point ? (points[place - 1] ? `L${point}` : `M${point}h0`) : "",
    );
    return series(name.toUpperCase(), svg("path", { d: steps.join("") }));
  };
  const about = (second, place) => {
    const text = `${format.plural(second.count, "answer")}, p50 ${format.ms(second.p50_ms)}, p99 ${format.ms(second.p99_ms)}`;
    return hint(place / seconds.length, (place + 1) / seconds.length, text);
  };
  return chart(
    "latency",
    `p50 and p99 over the last minute, against a budget of ${format.ms(budget)}`,
    decades.map((ms) => level(y(ms), format.ms(ms))),
    across("budget", y(budget)),
    svg(
      "text.budget.end",
      { x: "100%", y: percent(y(budget)), dy: -6 },
      `Budget ${format.ms(budget)}`,
    ),
    svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" }, line("p99"), line("p50")),
    seconds.map(about),
  );
}

/** The answers of each second. It sits under the latency chart, and carries the time axis of both. */
export function rateChart(seconds) {
  const most = Math.max(...seconds.map((second) => second.count), 1);
  const column = ({ count }, place) =>
    span((place + 0.15) / seconds.length, (place + 0.85) / seconds.length, {
      y: percent(1 - count / most),
      height: percent(count / most),
      rx: 1,
    });
  return chart(
    "rate",
    `Answers in each second, at most ${most}`,
    level(0, `${format.count(most)}/s`),
    level(1, "0"),
    seconds.map(column),
    [below("start", 0, "1 min ago"), below("middle", "50%", "30 s"), below("end", "100%", "now")],
  );
}

/** A column for each date, stacked from `layers`, which each have a name, a colour and values. */
export function dailyChart(dates, layers, describe) {
  const totals = dates.map((_, place) =>
    layers.reduce((sum, { values }) => sum + values[place], 0),
  );
  const most = Math.max(...totals, 1);
  const decade = 10 ** Math.floor(Math.log10(Math.max(most / 4, 1)));
  const step = decade * [1, 2, 5, 10].find((factor) => 4 * factor * decade >= most);
  const ticks = Array.from({ length: Math.ceil(most / step) + 1 }, (_, count) => count * step);
  const y = (amount) => 1 - amount / ticks.at(-1);
  const x = (place) => place / dates.length;

  const column = (date, place) => {
    let reached = 0;
    const pieces = layers.map(({ values, colour }) => {
      reached += values[place];
      const size = {
        y: percent(y(reached)),
        height: percent(1 - y(values[place])),
      };
      return colour(span(x(place + 0.12), x(place + 0.88), size));
    });
    const lines = layers.map(({ name, values }) => `${name}: ${describe(values[place])}`);
    return [pieces, hint(x(place), x(place + 1), [format.date(date), ...lines].join("\n"))];
  };
  const middle = Math.floor(dates.length / 2);
  return chart(
    "daily",
    `From ${format.date(dates[0])} to ${format.date(dates.at(-1))}, at most ${describe(Math.max(...totals))} a day`,
    ticks.map((amount) => level(y(amount), format.compact(amount))),
    dates.map(column),
    below("start", 0, format.date(dates[0])),
    below("middle", percent(x(middle + 0.5)), format.date(dates[middle])),
    below("end", "100%", "Today"),
  );
}

/** Bars from zero, as {series: share of the width}, drawn in turn. */
export const meter = (label, shares) =>
  chart(
    "meter",
    label,
    span(0, 1, { class: "track", rx: 3 }),
    Object.entries(shares).map(([name, share]) => series(name, span(0, share || 0, { rx: 3 }))),
  );

/** Returns what draws any of these scores on one scale: gains right of zero, and losses left. */
export function scoreBars(scores) {
  const total = (parts, side) => Object.values(parts).reduce((sum, part) => sum + side(part, 0), 0);
  const low = Math.min(0, ...scores.map((parts) => total(parts, Math.min)));
  const high = Math.max(0, ...scores.map((parts) => total(parts, Math.max)));
  const x = (score) => (score - low) / (high - low || 1);
  return (parts) => {
    const reached = { gains: 0, losses: 0 };
    const pieces = Object.entries(parts).map(([name, value]) => {
      const side = value < 0 ? "losses" : "gains";
      const start = reached[side];
      reached[side] += value;
      return series(name, span(x(start), x(reached[side])));
    });
    return chart(
      "meter",
      "The parts of the score",
      span(0, 1, { class: "track" }),
      pieces,
      upright("mark", x(0)),
    );
  };
}

const rangeOf = ({ low, high }, describe) => `${describe(low)} to ${describe(high)}`;

/** An estimate, beside the ends of its interval. */
export const figure = (estimate, describe) =>
  html(
    "p.figure",
    html("b", describe(estimate.value)),
    html("span.note", rangeOf(estimate, describe)),
  );

/** Returns what draws any of these estimates on one scale, with a line at `reference` if given. */
export function intervals(estimates, describe, reference) {
  const ends = [
    ...estimates.flatMap((estimate) => (estimate ? [estimate.low, estimate.high] : [])),
    reference ?? [],
  ].flat();
  const low = Math.min(...ends);
  const x = (value) => 0.03 + (0.94 * (value - low)) / (Math.max(...ends) - low || 1);
  return (estimate, tone = "plain") => {
    if (!estimate) return html("span.note", "No data yet");
    const drawing = chart(
      `interval.${tone}`,
      `${describe(estimate.value)}, from ${rangeOf(estimate, describe)}`,
      across("grid", 0.5),
      reference != null && upright("mark", x(reference)),
      svg("line.range", {
        x1: percent(x(estimate.low)),
        x2: percent(x(estimate.high)),
        y1: "50%",
        y2: "50%",
      }),
      svg("circle", { cx: percent(x(estimate.value)), cy: "50%", r: 4.5 }),
    );
    return html("div", figure(estimate, describe), drawing);
  };
}
