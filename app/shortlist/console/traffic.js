// Sample traffic, which the page sends so that an idle server has latency to show.

import { get, post } from "./api.js";
import { fill, html } from "./dom.js";
import * as format from "./format.js";
import { button } from "./parts.js";

const COUNT = 600;
const PAUSE_MS = 50;
const PAUSE_AFTER_FAILURE_MS = 1000;
const MAX_FAILURES_IN_A_ROW = 5;

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** A button that starts and stops it, beside its progress. */
export function sampleTraffic(signal) {
  const [bar, outcome] = [
    html("progress", { max: COUNT, "aria-label": "Sent" }),
    html("span.note"),
  ];
  const toggle = button("", () => (run ? run.abort() : start()));
  let run;

  function draw() {
    bar.hidden = !run;
    fill(toggle, run ? "Stop sending" : "Send sample requests");
  }

  function report(sent, failed) {
    bar.value = sent;
    fill(outcome, `${format.count(sent)} of ${COUNT} sent`, failed > 0 && `, ${failed} failed`);
  }

  async function start() {
    run = new AbortController();
    report(0, 0);
    draw();
    await send(AbortSignal.any([signal, run.signal]), report).catch((error) =>
      fill(outcome, html("span.bad", { role: "alert" }, `Stopped. ${error.message}`)),
    );
    run = null;
    draw();
  }

  draw();
  return [outcome, bar, toggle];
}

/** The requests name no user, so no experiment counts them. */
async function send(signal, report) {
  let [items, failed, inARow] = [null, 0, 0];
  for (let sent = 1; sent <= COUNT && !signal.aborted; sent++) {
    try {
      items ??= (await get("v1/sample", { count: COUNT })).items;
      const start = sent % (items.length || 1);
      await post("v1/retrieve", { history: items.slice(start, start + 3) });
      inARow = 0;
    } catch (error) {
      if (!error.isTemporary || ++inARow === MAX_FAILURES_IN_A_ROW) throw error;
      failed++;
    }
    report(sent, failed);
    await pause(inARow ? PAUSE_AFTER_FAILURE_MS : PAUSE_MS);
  }
}
