// Experiments: each variant's intervals, and what may be concluded from them.

import { get } from "./api.js";
import { intervals } from "./charts.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { alert, badge, empty, heading, note, panel, prose, table } from "./parts.js";

const TONES = { better: "good", worse: "bad", invalid: "bad", breached: "bad" };
const EXAMPLE = `[experiments.variety]
goal = "purchase"
variants.control = { share = 50 }
variants.diverse = { share = 50, diversity = 0.3 }`;

export async function experiments() {
  const reports = (await get("v1/experiments")).experiments;
  return [
    heading("Experiments", "Each variant beside the control, with 95% intervals."),
    reports.length ? reports.map(report) : html("div.panel", none()),
  ];
}

const none = () =>
  empty(
    "No experiments yet",
    "Add one to `shortlist.toml`. The server takes it up within a second.",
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
    experiment.sample_ratio_ok
      ? html("p.notice", prose(experiment.summary))
      : alert(experiment.summary),
    variants(experiment),
  );
}

function variants({ variants, control }) {
  const scale = (name, ...rest) =>
    intervals(
      variants.map((variant) => variant[name]),
      ...rest,
    );
  const percent = (share) => `${format.fixed(100 * share)}%`;
  const conversion = scale("conversion", percent);
  const clickRate = scale("click_rate", percent);
  const change = scale("conversion_change", (share) => format.signed(100 * share), 0);
  const columns = {
    Variant: identity,
    Conversion: (variant) => conversion(variant.conversion),
    "Change, in points": (variant) =>
      variant.name === control
        ? html("span.note", "The baseline")
        : change(variant.conversion_change, TONES[variant.finding]),
    "Click rate": (variant) => clickRate(variant.click_rate),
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
