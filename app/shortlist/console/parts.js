// The pieces that every view is made of.

import { html } from "./dom.js";

/** A message of the server's, with what it puts in backticks set as code. */
export const prose = (text) =>
  text.split("`").map((piece, index) => (index % 2 ? html("code", piece) : piece));

export const heading = (title, about, ...actions) =>
  html("header.heading", html("div", html("h1", title), html("p", about)), actions);

export const panel = (title, aside, ...content) =>
  html("section.panel", { "aria-label": title }, html("header", html("h2", title), aside), content);

export const note = (...content) => html("p.note", content);

/** The tone is "good", "bad" or "plain". */
export const badge = (text, tone = "plain") => html(`span.badge.${tone}`, text);

export const button = (label, onclick, attributes) =>
  html("button", { type: "button", onclick, ...attributes }, label);

export const empty = (title, advice, ...more) =>
  html("div.empty", html("h3", title), html("p", prose(advice)), more);

export const alert = (message, action) =>
  html("div.alert", { role: "alert" }, html("p", prose(message)), action);

export const notice = (message, tone) => html(`p.notice.${tone || "plain"}`, prose(message));

/** For a click that moves what is under the pointer, so that a double click acts once. */
export const once = (action) => (event) => event.detail > 1 || action();

export const textBox = (attributes) =>
  html("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

/** Each option is [value, label]. */
export function select(options, chosen, attributes) {
  const element = html(
    "select",
    attributes,
    options.map(([value, label]) => html("option", { value }, label)),
  );
  element.value = chosen;
  return element;
}

export const tile = (name, figure, detail, isBad) =>
  html(isBad ? "div.bad" : "div", html("dt", name), html("dd", html("b", figure), note(detail)));

export const legend = (...entries) =>
  html(
    "ul.legend",
    entries.map(([name, label]) => html("li", { "data-series": name }, label)),
  );

/** `columns` maps each title to a function of a row. A phone shows the titles beside the cells. */
export function table(columns, rows) {
  const entries = columns instanceof Map ? [...columns] : Object.entries(columns);
  const cells = (row) =>
    entries.map(([title, cell]) => html("td", { "data-title": title }, cell(row)));
  return html(
    "table",
    html(
      "thead",
      html(
        "tr",
        entries.map(([title]) => html("th", { scope: "col" }, title)),
      ),
    ),
    html(
      "tbody",
      rows.map((row) => html("tr", cells(row))),
    ),
  );
}

/** Resolves to whether the user went ahead. */
export function confirm(question, consequence, action) {
  const dialog = html(
    "dialog",
    { "aria-label": question },
    html("h2", question),
    html("p", consequence),
    html(
      "div.actions",
      button("Cancel", () => dialog.close()),
      button(action, () => dialog.close("yes"), { class: "primary" }),
    ),
  );
  document.querySelector("main").append(dialog);
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    }),
  );
}
