// The page's address, as in #try?user=u1. It holds the view, and all that the user chose in it.

import { state } from "./state.js";

function current() {
  const [view, ...query] = location.hash.slice(1).split("?");
  return { view, query: query.join("?") };
}

export const address = state(current());
addEventListener("hashchange", () => address.set(current()));

export const parameters = () => new URLSearchParams(address.value.query);

/** Makes a step that Back can undo. With `replaces`, it takes the place of the current one. */
export function navigate(pairs, { replaces = false } = {}) {
  const query = String(new URLSearchParams(pairs));
  if (query === String(parameters())) return;
  history[replaces ? "replaceState" : "pushState"](null, "", `#${address.value.view}?${query}`);
  address.set(current());
}
