// Experiments: each variant's intervals, and what may be concluded from them.

import { get } from "./api.js";
import { figure, intervals } from "./charts.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { live } from "./live.js";
import { alert, badge, empty, heading, note, notice, panel, prose, table } from "./parts.js";
import { server } from "./server.js";

const EVERY_MS = 3000;
const TONES = { better: "good", worse: "bad", invalid: "bad", breached: "bad" };
const EXAMPLE = `[experiments.variety]
goal = "purchase"
variants.control = { share = 50 }
variants.diverse = { share = 50, diversity = 0.3 }`;

export function experiments(signal) {
  const body = html("div.stack");
  const reports = live(body, {
    signal,
    everyMs: EVERY_MS,
    isCostly: true,
    load: async () => [
      (await get("v1/experiments")).experiments,
      server.value.workers.some((worker) => worker.load_error),
    ],
    show: ([all, isRefused]) =>
      fill(body, all.length ? [all.map(report), where()] : html("div.panel", none(isRefused))),
  });
  return [
    heading(
      "Experiments",
      "Each figure has its 95% interval. Under it is the change from the control, in points for a rate.",
    ),
    reports.element,
  ];
}

const where = () => note("Experiments are set in ", html("code", server.value.config_file), ".");

const none = (isRefused) =>
  empty(
    isRefused ? "The settings in use have no experiment" : "No experiments yet",
    isRefused
      ? `If you added one to \`${server.value.config_file}\`, the error above says why it has not started.`
      : `Add one to \`${server.value.config_file}\`, on the server. It starts within a second.`,
    html("pre", EXAMPLE),
  );

function report(experiment) {
  const facts = [
    `Goal: ${experiment.goal}`,
    experiment.scenario && `scenario ${experiment.scenario}`,
    format.plural(experiment.users, "user") +
      (experiment.planned_users ? ` of ${format.count(experiment.planned_users)} planned` : ""),
    experiment.started && `since ${format.day(experiment.started)}`,
  ];
  return panel(
    experiment.name,
    experiment.running ? badge("running", "good") : badge("stopped"),
    note(facts.filter(Boolean).join(" · ")),
    (experiment.sample_ratio_ok ? notice : alert)(experiment.summary),
    variants(experiment),
    experiment.variants.some((variant) => variant.share > 0 && !variant.click_rate) &&
      html("p.note.hint", prose(NEEDS_IMPRESSIONS)),
  );
}

const NEEDS_IMPRESSIONS =
  "A click rate needs impressions. Post an `impression` event for each item that you show, and " +
  "one for each click, with the answer's `request_id`. The rate appears once five users have each.";

function variants({ variants, control, goal }) {
  const decisive = goal === "value" ? "value" : "conversion";
  const measure = (name, describe, describeChange) => {
    const changeOf = (variant) => variant[`${name}_change`];
    const changes = intervals(variants.map(changeOf), describeChange, 0);
    return (variant) => {
      if (!variant[name]) return html("span.note", "No data yet");
      const tone = name === decisive ? TONES[variant.finding] : "plain";
      const change =
        variant.name === control ? note("The baseline") : changes(changeOf(variant), tone);
      return html("div.measure", figure(variant[name], describe), change);
    };
  };
  const percent = (share) => `${format.fixed(100 * share)}%`;
  const points = (share) => format.signed(100 * share);
  const columns = {
    Variant: identity,
    Conversion: measure("conversion", percent, points),
    "Click rate": measure("click_rate", percent, points),
    ...(variants.some((variant) => variant.value) && {
      "Value per user": measure("value", format.fixed, format.signed),
    }),
    Guardrails: guardrails,
  };
  return table(columns, variants);
}

const identity = ({ name, finding, users, share, release }) => [
  html("p.name", html("b", name), finding && badge(finding, TONES[finding])),
  note(
    `${format.plural(users, "user")} · ${format.percent(share)} share`,
    release && ` · release ${release}`,
  ),
];

function guardrails(variant) {
  const line = (figure, state) =>
    note(figure, state && [" · ", html(`span.${TONES[state] ?? "plain"}`, state)]);
  return html(
    "div",
    line(`p99 ${format.ms(variant.p99_ms)}`, variant.latency),
    line(`${format.plural(variant.items_shown, "item")} shown`, variant.coverage),
  );
}
