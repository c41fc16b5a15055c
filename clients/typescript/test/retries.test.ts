/** Deadlines, retries and errors, against a scripted server on loopback. */

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, type ServerResponse } from "node:http";
import type { AddressInfo } from "node:net";
import { json } from "node:stream/consumers";
import { type TestContext, test } from "node:test";
import { type Answer, Client, Reporter, type UserEvent } from "shortlist-client";

type Reply = (response: ServerResponse) => void;

const fine: Reply = (response) => response.end("{}");
const dropped: Reply = (response) => response.destroy();
const silent: Reply = () => {};
const refused =
  (status: number, headers = {}): Reply =>
  (response) =>
    response.writeHead(status, headers).end(JSON.stringify({ status, detail: "Because." }));

/** It gives these replies in turn, and then the last for ever. */
async function scripted(context: TestContext, ...replies: Reply[]) {
  const calls: { bearer: string | undefined; events: UserEvent[] }[] = [];
  const server = createServer(async (request, response) => {
    const { events } = (await json(request)) as { events: UserEvent[] };
    calls.push({ bearer: request.headers.authorization, events });
    replies[Math.min(calls.length, replies.length) - 1]?.(response);
  }).listen(0, "127.0.0.1");
  await once(server, "listening");
  context.after(() => server.close().closeAllConnections());
  return { url: `http://127.0.0.1:${(server.address() as AddressInfo).port}`, calls, server };
}

test("a lost answer and a 503 are retried, with the same event ids", async (context) => {
  const { url, calls } = await scripted(context, dropped, refused(503), fine);
  await new Client({ url }).addEvents([{ user: "ana", item: "a" }]);
  assert.equal(calls.length, 3);
  assert.match(String(calls[0]?.events[0]?.id), /^generated-/);
  assert.deepEqual(calls[2], calls[0]);
});

for (const [status, name, attempts] of [
  [301, "ShortlistError", 1],
  [401, "AccessError", 1],
  [404, "NotFoundError", 1],
  [422, "InputError", 1],
  [429, "UnavailableError", 3],
  [500, "ShortlistError", 1],
  [503, "UnavailableError", 3],
] as const) {
  test(`a ${status} throws ${name} after ${attempts} attempts`, async (context) => {
    const { url, calls } = await scripted(context, refused(status, { Location: "/elsewhere" }));
    await assert.rejects(new Client({ url }).retrieve(), { name, status, message: "Because." });
    assert.equal(calls.length, attempts);
  });
}

test("a Retry-After beyond the deadline ends the call at once", async (context) => {
  const { url, calls } = await scripted(context, refused(429, { "Retry-After": "60" }));
  await assert.rejects(new Client({ url }).retrieve(), { status: 429 });
  assert.equal(calls.length, 1);
});

test("another server's page is not taken for an answer or a missing item", async (context) => {
  for (const status of [200, 404]) {
    const { url } = await scripted(context, (response) => response.writeHead(status).end("<p>"));
    await assert.rejects(new Client({ url }).retrieve(), { name: "ShortlistError" });
  }
});

test("the deadline covers the answer, its body and the wait for a token", async (context) => {
  const late = { name: "UnavailableError", message: /in 50 ms/ };
  for (const reply of [silent, (response: ServerResponse) => response.write("{")]) {
    const { url } = await scripted(context, reply);
    await assert.rejects(new Client({ url, timeoutMs: 50 }).retrieve(), late);
  }
  const { url } = await scripted(context, fine);
  const client = new Client({ url, token: () => new Promise(() => {}) });
  await assert.rejects(client.retrieve({}, { timeoutMs: 50 }), late);
});

test("a signal cancels a call", async (context) => {
  const typing = new AbortController();
  const { url, calls } = await scripted(context, () => typing.abort());
  const retrieve = () => new Client({ url }).retrieve({}, { signal: typing.signal });
  await assert.rejects(retrieve(), { name: "AbortError" });
  await assert.rejects(retrieve(), { name: "AbortError" });
  assert.equal(calls.length, 1);
});

test("calls share a token, and renew it once when it is refused", async (context) => {
  const { url, calls } = await scripted(
    context,
    refused(401),
    refused(401),
    fine,
    fine,
    refused(401),
  );
  let issued = 0;
  const client = new Client({ url, token: async () => `t${++issued}` });
  await Promise.all([client.retrieve(), client.retrieve()]);
  assert.equal(issued, 2);
  await assert.rejects(client.retrieve(), { name: "AccessError" });
  assert.equal(calls.at(-1)?.bearer, "Bearer t3");
});

test("a failure to get a token is not remembered", async (context) => {
  const { url } = await scripted(context, fine);
  const never = () => new Promise<string>(() => {});
  const tokens = [() => Promise.reject(new Error("Offline.")), never, () => "t"];
  const client = new Client({ url, token: () => tokens.shift()?.() ?? "" });
  await assert.rejects(client.retrieve(), /Offline/);
  await assert.rejects(client.retrieve({}, { timeoutMs: 10 }), /in 10 ms/);
  await client.retrieve();
});

function answerOf(count: number): Answer {
  const items = Array.from({ length: count }, (_, n) => ({ id: `i${n}`, score: 0, sources: [] }));
  return { items, request_id: "r", release: "", flags: [], took_ms: 0, budget_ms: 0 };
}

test("the reporter sends impressions in batches, each once", async (context) => {
  const { url, calls } = await scripted(context, fine);
  const reporter = new Reporter(new Client({ url }), "ana");
  const answer = answerOf(130);
  reporter.shown(answer);
  reporter.shown(answer, ["i3"]);
  await reporter.close();
  assert.deepEqual(calls.map((call) => call.events.length).sort(), [100, 30]);
});

test("the reporter sends by itself after its delay", async (context) => {
  const { url, server } = await scripted(context, fine);
  const reporter = new Reporter(new Client({ url }), "ana", { delayMs: 1 });
  reporter.shown(answerOf(2));
  await once(server, "request");
  await reporter.close();
});

test("the reporter keeps events through an outage, but not those that are refused", async (context) => {
  const { url, calls } = await scripted(context, refused(503), refused(403), fine);
  const errors: unknown[] = [];
  const client = new Client({ url, retries: 0 });
  const reporter = new Reporter(client, "ana", { onError: (error) => errors.push(error) });
  reporter.clicked(answerOf(2), "i1");
  for (let round = 0; round < 3; round++) await reporter.flush();
  const sent = calls[0]?.events.map(
    (event) => `${event.type} ${event.position} ${event.request_id}`,
  );
  assert.deepEqual(sent, ["impression 2 r", "click 2 r"]);
  assert.deepEqual(calls, [calls[0], calls[0]]);
  assert.equal(errors.length, 2);
});
