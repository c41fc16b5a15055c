// Filters, as JSON, as the builder's conditions and as words. A condition is [field, operator, value].

import { Problem } from "./api.js";

const EQUALITY = { $eq: "is", $ne: "is not" };

/** The operators that the builder offers for each kind of field, with their words. */
const OPERATORS = {
  text: EQUALITY,
  list: { $eq: "has", $ne: "lacks" },
  number: {
    $lte: "is at most",
    $gte: "is at least",
    $lt: "is below",
    $gt: "is above",
    ...EQUALITY,
  },
  time: { $gt: "is after", $lt: "is before", $gte: "is from", $lte: "is until" },
  boolean: { $eq: "is" },
};
const EACH_OF = { $in: "$eq", $nin: "$ne" };

export const operatorsOf = (kind) => ({ ...OPERATORS[kind], $exists: "exists" });

/** The JavaScript type of the value that a condition takes. */
export const valueType = (kind, operator) =>
  operator === "$exists" || kind === "boolean" ? "boolean" : kind === "number" ? kind : "string";

/** A text can equal only one value, so several such conditions on a field are alternatives. */
const isAlternative = ([field, operator], kinds) => operator === "$eq" && kinds[field] === "text";

/** Groups the `entries` whose conditions are alternatives to each other. */
export function alternatives(entries, conditionOf, kinds) {
  const key = (entry) => (isAlternative(conditionOf(entry), kinds) ? conditionOf(entry)[0] : entry);
  return [...Map.groupBy(entries, key).values()];
}

const isObject = (value) => value?.constructor === Object;
const operands = (test) => Object.entries(isObject(test) ? test : { $eq: test });

export function parseFilter(text) {
  try {
    const filter = JSON.parse(text || "{}");
    if (isObject(filter)) return filter;
  } catch {
    // The parser's own message, about tokens and positions, would help few.
  }
  throw new Problem(
    422,
    'A filter is a JSON object with its names in double quotes, such as `{"category": "shoes"}`. ' +
      "The builder can write one for you.",
  );
}

export function toFilter(conditions, kinds) {
  const clauses = alternatives(conditions, (condition) => condition, kinds).map((group) => {
    const [field, operator, value] = group[0];
    if (group.length > 1) return [field, { $in: group.map((condition) => condition[2]) }];
    return [field, operator === "$eq" ? value : { [operator]: value }];
  });
  const filter = Object.fromEntries(clauses);
  if (Object.keys(filter).length === clauses.length) return filter;
  return { $and: clauses.map((clause) => Object.fromEntries([clause])) };
}

/** Null if the builder cannot say the same. */
export function toConditions(filter, kinds) {
  const entries = (clause) =>
    Object.entries(isObject(clause) ? clause : { $not: null }).flatMap(([key, value]) =>
      key === "$and" && Array.isArray(value) ? value.flatMap(entries) : [[key, value]],
    );
  const [conditions, withAlternatives] = [[], new Set()];
  for (const [field, test] of entries(filter)) {
    const kind = Object.hasOwn(kinds, field) && kinds[field];
    if (!kind || !operands(test).length) return null;
    for (const [given, operand] of operands(test)) {
      const isList =
        Array.isArray(operand) && (given === "$nin" || (given === "$in" && kind === "text"));
      const [operator, values] = isList ? [EACH_OF[given], operand] : [given, [operand]];
      const fits = (value) => typeof value === valueType(kind, operator) && value !== "";
      if (!operatorsOf(kind)[operator] || !values.length || !values.every(fits)) return null;
      if (isAlternative([field, operator], kinds)) {
        if (withAlternatives.has(field)) return null;
        withAlternatives.add(field);
      }
      conditions.push(...values.map((value) => [field, operator, value]));
    }
  }
  return conditions;
}

/** The fields that a filter names. */
export const fieldsIn = (filter = {}) =>
  Object.entries(filter).flatMap(([key, value]) =>
    /^\$(and|or|not)$/.test(key) ? [value].flat().flatMap((part) => fieldsIn(part)) : [key],
  );

/** For a filter that the server has accepted. */
export function inWords(filter, kinds) {
  const test = (field, tests) =>
    operands(tests).map(([operator, operand]) => {
      if (operator === "$not") return `not (${test(field, operand).join(" and ")})`;
      if (operator === "$exists") return `${field} ${operand ? "exists" : "is missing"}`;
      const words = { ...OPERATORS.number, ...OPERATORS[kinds[field]] };
      const values = [operand]
        .flat()
        .map((value) => (isObject(value) ? JSON.stringify(value) : value));
      const some =
        values.length > 5 ? [...values.slice(0, 4), `${values.length - 4} more`] : values;
      return `${field} ${words[EACH_OF[operator] ?? operator]} ${some.join(" or ") || "nothing"}`;
    });
  const clause = ([key, value]) => {
    const parts = () => value.map((part) => inWords(part, kinds));
    if (key === "$and") return parts();
    if (key === "$or") return `(${parts().join(", or ")})`;
    return key === "$not" ? `not (${inWords(value, kinds)})` : test(key, value);
  };
  return Object.entries(filter).flatMap(clause).filter(Boolean).join(" and ");
}
