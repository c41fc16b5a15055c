// Sends each line's request with fetch. tests/callers.py has the lines' form.
import { createInterface } from "node:readline";

for await (const line of createInterface({ input: process.stdin })) {
  const [method, url, hex, framing, ...words] = line.split("\t");
  const bytes = Buffer.from(hex, "hex");
  const body = framing === "chunked" ? new Blob([bytes]).stream() : hex ? bytes : undefined;
  const headers = words.flatMap((name, place) => (place % 2 ? [] : [[name, words[place + 1]]]));
  const response = await fetch(url, { method, headers, body, duplex: "half" });
  const wanted = ["date", "cache-control"].map((name) => response.headers.get(name));
  console.log([response.status, ...wanted, await response.text()].join("\t"));
}
