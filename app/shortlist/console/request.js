// The request that Try it makes. The address holds it, as texts and lists of ids.

import { address, navigate, parameters } from "./address.js";
import { parseFilter } from "./filters.js";

const TEXTS = ["user", "query", "intent", "scenario", "k", "filter"];
const LISTS = ["seed", "history"];

export function chosen() {
  const given = parameters();
  return Object.fromEntries([
    ...TEXTS.map((name) => [name, given.get(name) ?? ""]),
    ...LISTS.map((name) => [name, given.getAll(name)]),
  ]);
}

/** `user` stays even when it is empty, since an address with nothing in it picks one at random. */
export function choose(fields, options) {
  if (address.value.view !== "try") return; // The user has moved on meanwhile.
  const pairs = Object.entries({ ...chosen(), ...fields }).flatMap(([name, value]) =>
    [value].flat().map((entry) => [name, entry]),
  );
  navigate(
    pairs.filter(([name, value]) => value || name === "user"),
    options,
  );
}

/** The body for /v1/retrieve. It has only what the user chose, so a scenario decides the rest. */
export function body() {
  const request = Object.fromEntries(Object.entries(chosen()).filter(([, value]) => value.length));
  request.filter &&= parseFilter(request.filter);
  request.k &&= Number(request.k);
  if (request.seed?.length === 1) request.seed = request.seed[0];
  return request;
}
