// A request as code to paste. Its values are quoted for that language, and the key is left out.

import { hasKey } from "./api.js";
import { fill, html } from "./dom.js";
import { button, panel } from "./parts.js";
import { body } from "./request.js";

const KEY = "SHORTLIST_ADMIN_KEY";
const server = () => new URL(".", location).href.slice(0, -1);
const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;

function literal(value) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  return `{${Object.entries(value)
    .map((pair) => pair.map(literal).join(": "))
    .join(", ")}}`;
}

const LANGUAGES = {
  curl: (request) =>
    [
      `curl ${shellWord(`${server()}/v1/retrieve`)}`,
      ...(hasKey() ? [`-H "Authorization: Bearer $${KEY}"`] : []),
      "-H 'Content-Type: application/json'",
      `-d ${shellWord(JSON.stringify(request))}`,
    ].join(" \\\n  "),
  Python: (request) =>
    [
      `${hasKey() ? "import os\n" : ""}from shortlist import Client\n`,
      `client = Client(${literal(server())}${hasKey() ? `, key=os.environ["${KEY}"]` : ""})`,
      "answer = client.retrieve(",
      ...Object.entries(request).map(([name, value]) => `    ${name}=${literal(value)},`),
      ")",
    ].join("\n"),
};

/** `show` makes it match the address. It never waits for an answer, so it cannot fall behind. */
export function snippets() {
  const [code, outcome] = [html("pre"), html("span.note", { role: "status" })];
  let write = LANGUAGES.curl;

  function show() {
    try {
      fill(code, write(body()));
      fill(outcome);
    } catch {
      fill(code);
      fill(outcome, "The filter is not valid, so there is nothing to copy.");
    }
  }

  async function copy(language, pressed) {
    pressed.focus(); // Leaving a box makes what was typed in it part of the request.
    write = LANGUAGES[language];
    show();
    if (!code.textContent) return;
    try {
      await navigator.clipboard.writeText(code.textContent);
      fill(outcome, "Copied");
    } catch {
      // Browsers keep the clipboard from a page that came over plain HTTP.
      getSelection().selectAllChildren(code);
      fill(outcome, "Selected, for you to copy");
    }
  }

  const buttons = Object.keys(LANGUAGES).map((language) =>
    button(`Copy as ${language}`, ({ target }) => copy(language, target), {
      // Or a new answer could move the button between the press and the release.
      onmousedown: (event) => event.preventDefault(),
    }),
  );
  show();
  return { show, element: panel("Request", html("div.actions", outcome, buttons), code) };
}
