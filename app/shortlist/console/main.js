// Shows the view that the address names, or else the key prompt, or what went wrong.

import { hasKey, useKey } from "./api.js";
import { fill, html } from "./dom.js";
import { experiments } from "./experiments.js";
import { overview } from "./overview.js";
import { alert, button, note } from "./parts.js";
import { releases } from "./releases.js";
import { tryIt } from "./try.js";

// Each resolves to its elements. Its `signal` aborts once the user has moved on.
const VIEWS = {
  "#overview": overview,
  "#try": tryIt,
  "#releases": releases,
  "#experiments": experiments,
};

const main = document.querySelector("main");
let visit = new AbortController();

async function show() {
  visit.abort();
  const { signal } = (visit = new AbortController());
  const [asked, query] = location.hash.split("?");
  const name = asked in VIEWS ? asked : "#overview";
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === name ? "page" : null;
    if (link.ariaCurrent) document.title = `${link.textContent} · Shortlist`;
  }
  main.ariaBusy = true;
  const content = await VIEWS[name]({ signal, query: new URLSearchParams(query) }).catch((error) =>
    error.needsKey ? keyPrompt(error) : failure(error),
  );
  if (signal.aborted) return;
  fill(main, content).ariaBusy = false;
  main.querySelector("[autofocus]")?.focus();
}

function keyPrompt(error) {
  const input = html("input", {
    type: "password",
    autocomplete: "current-password",
    required: "",
    autofocus: "",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    useKey(input.value);
    show();
  };
  return html(
    "form.panel.gate",
    { onsubmit },
    html("h1", "This server needs its key"),
    note(
      "Enter its ",
      html("code", "SHORTLIST_ADMIN_KEY"),
      ". The key is forgotten when you leave this page.",
    ),
    hasKey() && alert(error.status === 401 ? "The server does not know that key." : error.message),
    html("label", "Admin key", input),
    html("button.primary", "Unlock"),
  );
}

const failure = (error) =>
  html(
    "div.panel.gate",
    html("h1", "This view did not load"),
    alert(error.message),
    button("Try again", show),
  );

addEventListener("hashchange", show);
show();
