// The filter builder: a line for each condition, with the values that items have. Or else JSON.

import { get } from "./api.js";
import { fill, html } from "./dom.js";
import {
  alternatives,
  operatorsOf,
  parseFilter,
  toConditions,
  toFilter,
  valueType,
} from "./filters.js";
import * as format from "./format.js";
import { button, select, textBox } from "./parts.js";
import { suggestions } from "./suggestions.js";

const BOOLEANS = { true: "true", false: "false" };
const RECENTLY = { "now-24h": "A day ago", "now-7d": "A week ago", "now-30d": "30 days ago" };

export const valuesOf = (field, text = "") => get("v1/console/values", { field, text });

/** `onChange` gets the filter as JSON text, and `show` takes one. */
export function filterBuilder(kinds, onChange) {
  const element = html("div.filter", { role: "group", "aria-label": "Filter" });
  let [text, lines] = [null, []];

  function show(latest) {
    if (latest === text) return; // Lines that are still being filled in must stay.
    text = latest;
    if (conditionsOfText()) build();
    else editJson();
  }

  function conditionsOfText() {
    try {
      return toConditions(parseFilter(text), kinds);
    } catch {
      return null;
    }
  }

  function build() {
    lines = (conditionsOfText() ?? []).map(line);
    drawLines();
  }

  function drawLines() {
    const firstField = Object.keys(kinds).find((name) => name !== "id") ?? "id";
    const add = () => {
      lines.push(line([firstField]));
      drawLines();
      lines.at(-1).element.querySelector("select").focus();
    };
    fill(
      element,
      lines.map((own) => own.element),
      html(
        "div.actions",
        button(lines.length ? "+ Add a condition" : "+ Add a filter", add, { class: "quiet" }),
        button("Edit as JSON", () => editJson().focus(), { class: "quiet" }),
      ),
    );
    join();
  }

  /** Puts alternatives side by side, and writes "and" or "or" before each line. */
  function join() {
    const groups = alternatives(lines, (own) => own.condition(), kinds);
    groups.forEach((group, place) => {
      group.forEach(({ element }, inGroup) => {
        element.style.order = place - groups.length;
        fill(element.firstChild, inGroup ? "or" : place ? "and" : "Where");
      });
    });
  }

  function commit() {
    const complete = lines.map((own) => own.condition()).filter(([, , value]) => value !== "");
    join();
    text = complete.length ? JSON.stringify(toFilter(complete, kinds)) : "";
    onChange(text);
  }

  function line(condition) {
    const own = conditionLine(condition, kinds, commit, () => {
      lines = lines.filter((other) => other !== own);
      drawLines();
      commit();
      element.querySelector(".actions button").focus();
    });
    return own;
  }

  function editJson() {
    const input = textBox({
      value: text,
      "aria-label": "Filter as JSON",
      placeholder: '{"id": {"$ne": "…"}}',
    });
    const useBuilder = () => {
      build();
      commit();
    };
    const leave = button("", useBuilder, { class: "quiet" });
    const name = () =>
      fill(leave, conditionsOfText() ? "Use the builder" : "Clear, and use the builder");
    input.addEventListener("change", () => {
      text = input.value.trim();
      onChange(text);
      name();
    });
    fill(element, html("div.json", input, name()));
    return input;
  }

  return { element, show };
}

function conditionLine([field, operator, value = ""], kinds, onChange, onRemove) {
  const [operatorSlot, valueSlot] = [html("div"), html("div.suggesting")];
  const names = Object.keys(kinds).map((name) => [name, name]);
  const fields = select(names, field, { "aria-label": "Field", onchange: restart });
  let operators, input, type;

  function drawOperators(chosen) {
    const offered = Object.entries(operatorsOf(kinds[fields.value]));
    const onchange = () => {
      if (valueType(kinds[fields.value], operators.value) !== type) drawValue("");
      onChange();
    };
    operators = select(offered, chosen ?? offered[0][0], { "aria-label": "Operator", onchange });
    fill(operatorSlot, operators);
  }

  function drawValue(shown) {
    const attributes = { "aria-label": "Value", onchange: onChange };
    type = valueType(kinds[fields.value], operators.value);
    if (type === "boolean") {
      input = select(Object.entries(BOOLEANS), String(shown !== false), attributes);
      return fill(valueSlot, input);
    }
    const numeric = type === "number" && { type, step: "any" };
    input = textBox({ ...attributes, ...numeric, value: shown, placeholder: "Value" });
    const onPick = (option) => {
      input.value = option.value;
      onChange();
    };
    const find = (text) => offers(fields.value, kinds[fields.value], text);
    fill(valueSlot, input, suggestions(input, { find, onPick }));
  }

  function restart() {
    drawOperators();
    drawValue("");
    onChange();
  }

  function condition() {
    const text = input.value;
    const typed = { boolean: text === "true", number: text && Number(text), string: text };
    return [fields.value, operators.value, typed[type]];
  }

  drawOperators(operator);
  drawValue(value);
  const remove = button("×", onRemove, { class: "remove", "aria-label": "Remove this condition" });
  return {
    element: html("div.condition", html("span.note"), fields, operatorSlot, valueSlot, remove),
    condition,
  };
}

async function offers(field, kind, text) {
  const { counts = [], low, high } = await valuesOf(field, text);
  const option = ([value, detail]) => ({ value, label: String(value), detail });
  const ends = kind === "time" ? ["The earliest", "The latest"] : ["The lowest", "The highest"];
  return [
    ...counts.map(([value, count]) => [value, format.plural(count, "item")]),
    ...(kind === "time" ? Object.entries(RECENTLY) : []),
    ...(low == null ? [] : [low, high].map((value, end) => [value, ends[end]])),
  ].map(option);
}
