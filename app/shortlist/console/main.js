// Shows the view that the address names, or else the key prompt, under the server's banner.

import { address } from "./address.js";
import { hasKey, isLocked, useKey } from "./api.js";
import { fill, html } from "./dom.js";
import { experiments } from "./experiments.js";
import { insights } from "./insights.js";
import { overview } from "./overview.js";
import { alert, note } from "./parts.js";
import { releases } from "./releases.js";
import { askServer, banner, refreshServer, server } from "./server.js";
import { tryIt } from "./try.js";

// Each takes a signal that aborts once the user has moved on, and returns its elements.
const VIEWS = { overview, try: tryIt, insights, experiments, releases };

const [main, top, label] = ["main", ".banner", ".label"].map((name) =>
  document.querySelector(name),
);
let visit = new AbortController();
let shown;

function show() {
  const name = Object.hasOwn(VIEWS, address.value.view) ? address.value.view : "overview";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.dataset.view === name ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · Shortlist`;
    if (link.dataset.view === address.value.view) link.href = location.hash; // To come back to.
  }
  const view = isLocked.value ? keyPrompt : server.value.workers && VIEWS[name];
  if (!view || view === shown) return;
  visit.abort();
  [visit, shown] = [new AbortController(), view];
  fill(main, view(visit.signal)).querySelector("[autofocus]")?.focus();
}

function showServer() {
  fill(top, !isLocked.value && banner(server.value));
  top.classList.toggle("sticky", Boolean(server.value.problem));
  fill(label, server.value.label);
}

function keyPrompt() {
  const refusal = html("div", hasKey() && alert("The server no longer accepts your key."));
  const input = html("input", {
    type: "password",
    autocomplete: "current-password",
    required: "",
    autofocus: "",
  });
  async function onsubmit(event) {
    event.preventDefault();
    useKey(input.value);
    try {
      server.set(await askServer());
      isLocked.set(false);
    } catch ({ status, message }) {
      fill(refusal, alert(status === 401 ? "The server does not know that key." : message));
    }
  }
  return html(
    "form.panel.gate",
    { onsubmit },
    html("h1", "This server needs its key"),
    note(
      "Enter its ",
      html("code", "SHORTLIST_ADMIN_KEY"),
      ". The key is forgotten when you leave this page.",
    ),
    refusal,
    html("label", "Admin key", input),
    html("button.primary", "Unlock"),
  );
}

for (const shared of [address, isLocked, server]) shared.watch(show);
for (const shared of [isLocked, server]) shared.watch(showServer);
show();
refreshServer();
