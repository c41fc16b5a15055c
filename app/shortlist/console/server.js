// The state of the server, which is polled each second, and the banner that every view has for it.

import { get, isLocked } from "./api.js";
import { html } from "./dom.js";
import * as format from "./format.js";
import { alert, notice } from "./parts.js";
import { poll } from "./poll.js";
import { state } from "./state.js";

const EVERY_MS = 1000;
const PATIENCE_MS = 4000;

/** The last answer of /v1/console/server. While that call fails, `problem` says why. */
export const server = state({});

export const askServer = () => get("v1/console/server", null, PATIENCE_MS);

export const refreshServer = poll({
  everyMs: EVERY_MS,
  load: () => (isLocked.value ? server.value : askServer()),
  show: server.set,
  fail: (error) => isLocked.value || server.set({ ...server.value, problem: error.message }),
});

export function banner({ problem, workers = [] }) {
  if (problem) {
    const caveat = workers.length ? "What you see may be out of date. " : "";
    return alert(`${problem} ${caveat}This page keeps trying.`);
  }
  const stalled = workers.filter((worker) => worker.is_stalled).length;
  const errors = [...new Set(workers.flatMap((worker) => worker.load_error ?? []))];
  const behind = workers.find((worker) => worker.live !== worker.release);
  const lag = behind && `Release ${behind.live} is live, but ${whoServes(workers)}.`;
  return [
    stalled > 0 && alert(`${stalled} of ${format.plural(workers.length, "worker")} stalled.`),
    errors.map((error) => alert(`${lag ?? "The last good settings are still in use."} ${error}`)),
    lag && !errors.length && html("div", { role: "status" }, notice(`${lag} It is loading.`)),
  ];
}

/** As in "1 of 2 workers is serving v1, and 1 of 2 workers is serving v2". */
export function whoServes(workers) {
  const groups = Map.groupBy(workers, (worker) => worker.release);
  const everyone =
    workers.length > 1 ? `all ${workers.length} workers of this server are` : "this server is";
  const some = ({ length }) =>
    `${length} of ${workers.length} workers ${length > 1 ? "are" : "is"}`;
  return [...groups]
    .map(([release, group]) => `${groups.size > 1 ? some(group) : everyone} serving ${release}`)
    .join(", and ");
}
