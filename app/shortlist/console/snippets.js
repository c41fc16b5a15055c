// A request as code to paste. Its values are quoted for that language, and the key is left out.

import { hasKey } from "./api.js";
import { fill, html } from "./dom.js";
import { button, panel } from "./parts.js";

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

export function snippets() {
  const [code, outcome] = [html("pre"), html("span.note", { role: "status" })];
  let request = {};
  let write = LANGUAGES.curl;

  function show(latest) {
    request = latest;
    fill(code, write(request));
    fill(outcome);
  }

  async function copy(language) {
    write = LANGUAGES[language];
    show(request);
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
    button(`Copy as ${language}`, () => copy(language)),
  );
  return { show, element: panel("Request", html("div.actions", outcome, buttons), code) };
}
