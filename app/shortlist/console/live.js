// A part of a view that keeps itself current, and says when it is loading, stale or has failed.

import { fill, html } from "./dom.js";
import { alert, button } from "./parts.js";
import { poll } from "./poll.js";
import { server } from "./server.js";
import { state } from "./state.js";

const SLOW_MS = { asked: 200, unasked: 3000 };

/**
 * Frames `content`, which `show` fills in whenever `load` gives something new. It loads at once,
 * whenever the server changes or comes back, and as `poll` does. `refresh` loads for the user, and
 * `take` is for data that came another way.
 */
export function live(content, { signal, load, show, ...timing }) {
  const trouble = html("div.trouble");
  const loading = html("div.loading", { hidden: "" }, html("span", { role: "status" }, "Loading…"));
  const element = html("div.live", loading, trouble, content);
  const [data, problem] = [state(), state(null)];
  let slow;

  function setBusy(isBusy) {
    element.ariaBusy = isBusy;
    loading.hidden = !isBusy;
  }

  function settle(error) {
    clearTimeout(slow);
    setBusy(false);
    problem.set(error && { message: error.message, isTemporary: error.isTemporary });
  }

  function busyAfter(delayMs) {
    clearTimeout(slow);
    slow = setTimeout(setBusy, delayMs, true);
  }

  /** While the server is away, the banner speaks for every part. */
  function drawProblem() {
    const own = !server.value.problem && problem.value;
    element.classList.toggle("stale", Boolean(server.value.problem || own));
    fill(trouble, own && alert(own.message, own.isTemporary && button("Try again", refresh)));
  }

  const reload = poll({
    signal,
    ...timing,
    load() {
      busyAfter(SLOW_MS.unasked);
      return load();
    },
    show(result) {
      settle(null);
      data.set(result);
    },
    fail: settle,
  });

  function refresh() {
    const reloaded = reload();
    busyAfter(SLOW_MS.asked);
    return reloaded;
  }

  data.watch(show, signal);
  problem.watch(drawProblem, signal);
  server.watch(({ problem: isAway }) => {
    drawProblem();
    if (!isAway) reload();
  }, signal);
  drawProblem();
  queueMicrotask(refresh); // By then, the caller has what `load` may need.
  return { element, refresh, take: data.set };
}
