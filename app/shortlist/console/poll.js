// Loading again and again, so that an answer which is overtaken is never shown.

import { Problem } from "./api.js";

const REST_RATIO = 4;

/** Wraps `load`, so that `show` and `fail` hear only of its latest call. */
export function latestOnly(load, show, fail) {
  let latest = 0;
  return async (...given) => {
    const turn = ++latest;
    try {
      const result = await load(...given);
      if (turn === latest) show(result);
    } catch (error) {
      if (turn === latest) fail(error);
      if (!(error instanceof Problem)) reportError(error);
    }
  };
}

/**
 * Returns a function that loads now. After that it loads every `everyMs` if that is given, and
 * when the user comes back to the tab, until `signal` aborts. A hidden tab loads nothing. A costly
 * load is also given a rest that grows with the time that it took.
 */
export function poll({ signal, everyMs, isCostly, load, show, fail }) {
  let timer, started;
  const thenRest = (action) => (outcome) => {
    if (signal?.aborted) return;
    const restMs = isCostly ? REST_RATIO * (performance.now() - started) : 0;
    clearTimeout(timer);
    if (everyMs) timer = setTimeout(refreshIfSeen, Math.max(everyMs, restMs));
    action(outcome);
  };
  const loadLatest = latestOnly(load, thenRest(show), thenRest(fail));
  const refreshIfSeen = () => document.hidden || refresh();

  async function refresh() {
    clearTimeout(timer);
    started = performance.now();
    if (!signal?.aborted) await loadLatest();
  }

  document.addEventListener("visibilitychange", refreshIfSeen, { signal });
  return refresh;
}
