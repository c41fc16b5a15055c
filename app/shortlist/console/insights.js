// Insights: what each scenario showed and sold, day by day.

import { address, navigate, parameters } from "./address.js";
import { get } from "./api.js";
import { dailyChart, numbered } from "./charts.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { empty, heading, note, panel, select, table, tile } from "./parts.js";

const EVERY_MS = 5000;
const DAY_MS = 86_400_000;
const DEFAULTS = { days: "30", measure: "value" };
const PERIODS = ["7", "30", "90"];
const MEASURES = {
  value: ["Attributed value", format.fixed],
  conversions: ["Conversions", format.count],
  clicks: ["Clicks", format.count],
  impressions: ["Impressions", format.count],
};
const HOW =
  "Post each `impression` and `click` with the `request_id` of its answer, and each `purchase` " +
  "with its `value`.";
const CAVEAT =
  "A purchase counts for the scenario in which the user last clicked that item, within seven days. " +
  "Attributed value is not extra value: some of it would have been spent anyway, and only an " +
  "experiment can say how much. Value is after refunds, and days are in UTC.";

function chosen() {
  const { days, measure } = Object.fromEntries(parameters());
  return {
    days: PERIODS.includes(days) ? days : DEFAULTS.days,
    measure: Object.hasOwn(MEASURES, measure) ? measure : DEFAULTS.measure,
  };
}

export function insights(signal) {
  const choice = (name, label, options) =>
    select(options, chosen()[name], {
      "aria-label": label,
      onchange: ({ target }) => navigate({ ...chosen(), [name]: target.value }),
    });
  const choices = {
    measure: choice(
      "measure",
      "Measure",
      Object.entries(MEASURES).map(([name, [label]]) => [name, label]),
    ),
    days: choice(
      "days",
      "Period",
      PERIODS.map((days) => [days, `Last ${days} days`]),
    ),
  };
  const [body, days] = [html("div.stack"), html("div")];
  const byDay = html("details", html("summary", "Each day's figures"), days);

  async function load() {
    const { days, measure } = chosen();
    return [await get("v1/insights", { days }), measure];
  }

  function show([report, measure]) {
    const { scenarios, unattributed } = report;
    if (!scenarios.length && !unattributed.days.length)
      return fill(body, html("div.panel", empty("Nothing in this period", HOW)));
    const [title, describe] = MEASURES[measure];
    const [dates, names] = [datesOf(report), scenarios.map(nameOf).sort()];
    const colour = (own, element) => numbered(names.indexOf(nameOf(own)), element);
    const layers = scenarios.map((own) => {
      const amounts = new Map(own.days.map((day) => [day.day, day[measure]]));
      const values = dates.map((date) => amounts.get(date) ?? 0);
      return { name: nameOf(own), values, colour: (element) => colour(own, element) };
    });
    const legend = html(
      "ul.legend",
      layers.map((layer) => layer.colour(html("li", layer.name))),
    );
    fill(days, dailyTable(dates, layers, describe));
    fill(
      body,
      tiles(report),
      scenarios.length
        ? panel(`${title} by day`, legend, dailyChart(dates, layers, describe), byDay)
        : html("div.panel", empty("No event names an answer", HOW)),
      panel("By scenario", null, byScenario(report)),
    );
  }

  const figures = live(body, { signal, everyMs: EVERY_MS, isCostly: true, load, show });
  address.watch(() => {
    for (const [name, value] of Object.entries(chosen())) choices[name].value = value;
    figures.refresh();
  }, signal);
  return [
    heading(
      "Insights",
      "What each scenario showed and sold.",
      html("div.choices", Object.values(choices)),
    ),
    figures.element,
    note(CAVEAT),
  ];
}

const nameOf = ({ scenario }) => scenario ?? "(no scenario)";
const ratio = (part, whole) => format.percent(whole ? part / whole : null);

function datesOf({ start, end }) {
  const [first, last] = [start, end].map(Date.parse);
  return Array.from({ length: (last - first) / DAY_MS + 1 }, (_, step) =>
    new Date(first + step * DAY_MS).toISOString().slice(0, 10),
  );
}

function tiles({ scenarios, unattributed }) {
  const total = (name) => scenarios.reduce((sum, own) => sum + own[name], 0);
  const share = (name) => ratio(total(name), total(name) + unattributed[name]);
  return html(
    "dl.panel.tiles.four",
    tile("Attributed value", format.fixed(total("value"), 0), `${share("value")} of all value`),
    tile(
      "Conversions",
      format.count(total("conversions")),
      `${share("conversions")} of all purchases`,
    ),
    tile(
      "Clicks",
      format.count(total("clicks")),
      `${ratio(total("clicks"), total("impressions"))} of impressions`,
    ),
    tile(
      "Impressions",
      format.count(total("impressions")),
      `in ${format.plural(scenarios.length, "scenario")}`,
    ),
  );
}

const byScenario = ({ scenarios, unattributed }) =>
  html(
    "div.numbers",
    table(
      {
        Scenario: (own) =>
          own === unattributed ? html("span.note", "Not attributed") : html("b", nameOf(own)),
        Impressions: (own) => format.count(own.impressions),
        Clicks: (own) => format.count(own.clicks),
        "Click rate": (own) => ratio(own.clicks, own.impressions),
        Conversions: (own) => format.count(own.conversions),
        Refunded: (own) => format.fixed(own.refunded),
        Value: (own) => html("b", format.fixed(own.value)),
      },
      [...scenarios, unattributed],
    ),
  );

function dailyTable(dates, layers, describe) {
  const columns = layers.map(({ name, values }) => [name, (place) => describe(values[place])]);
  const day = ["Day (UTC)", (place) => html("b", format.date(dates[place]))];
  return html("div.numbers", table(new Map([day, ...columns]), [...dates.keys()].reverse()));
}
