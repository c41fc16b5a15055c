/** Every call, against the real server that tests/app/test_typescript_client.py starts. */

import assert from "node:assert/strict";
import { test } from "node:test";
import { AccessError, Client, InputError, NotFoundError, Reporter } from "shortlist-client";

const { SHORTLIST_URL: url, SHORTLIST_ADMIN_KEY: key } = process.env;
const client = new Client({ url, key: `${key}\n` });

test("a filter and fields compile, and are applied", async () => {
  const filter = { category: "shoes", $or: [{ price: { $lte: 80 } }, { id: { $in: ["none"] } }] };
  const { items } = await client.retrieve({ user: "u1", k: 3, filter, fields: ["price"] });
  assert.equal(items.length, 3);
  assert.ok(items.every((item) => Number(item.fields?.price) <= 80));
});

test("a page has its rows, and a cursor continues one", async () => {
  const { rows } = await client.page({ user: "u1", k: 2, rows: [{}, { cursor: "" }] });
  const next = await client.retrieve({ user: "u1", k: 2, cursor: rows[1]?.cursor });
  assert.equal(new Set([...rows, next].flatMap((row) => row.items.map(({ id }) => id))).size, 6);
});

test("what the compiler refuses, the server refuses too", async () => {
  // @ts-expect-error: There is no such field.
  await assert.rejects(client.retrieve({ limit: 3 }), InputError);
  // @ts-expect-error: There is no such intent.
  await assert.rejects(client.retrieve({ intent: "best" }), { status: 422, requestId: /\./ });
  await assert.rejects(new Client({ url }).retrieve(), AccessError);
});

test("items and users are written, read and removed, whatever their ids", async () => {
  for (const id of ["a/b?c#d %2F é", "../status", 7007]) {
    await client.putItems([{ id, fields: { price: 2.5, tags: ["new"] } }]);
    assert.equal((await client.getItem(id)).fields.price, 2.5);
    await client.putUsers([{ id, follow: ["Pacewick"] }]);
    const receipt = await client.addEvents([{ user: id, item: id, type: "view" }]);
    assert.deepEqual(receipt, { accepted: 1, duplicates: 0 });
    assert.equal((await client.getUser(id)).history[0]?.item, String(id));
    await client.deleteItem(id);
    await client.eraseUser(id);
    await assert.rejects(client.getItem(id), NotFoundError);
    await assert.rejects(client.getUser(id), NotFoundError);
  }
  await assert.rejects(client.putItems([{ id: "nowhere" }], { create: false }), InputError);
});

test("what fetch or JSON would change is refused", async () => {
  await assert.rejects(client.eraseUser(".."), InputError);
  await assert.rejects(client.putItems([{ id: "a", fields: { price: Number.NaN } }]), /NaN/);
});

test("the reports have their types", async () => {
  assert.equal((await client.status()).release, "demo");
  assert.equal((await client.experiments()).experiments[0]?.name, "generated-traffic");
  const { items } = await client.sample(2);
  assert.equal((await client.audience({ seed: items, k: 4 })).users.length, 4);
});

test("a reported click is credited with the purchase that follows", async () => {
  const tokens = [process.env.EXPIRED_TOKEN, process.env.ANAS_TOKEN];
  const browser = new Client({ url, token: () => tokens.shift() ?? "" });
  const answer = await browser.retrieve({ scenario: "search", k: 4 });
  const item = answer.items[1]?.id ?? "";
  const reporter = new Reporter(browser, "ana", { onError: assert.ifError });
  reporter.shown(answer);
  reporter.clicked(answer, item);
  await reporter.close();
  const purchase = { user: "ana", item, type: "purchase", value: 19 };
  await assert.rejects(browser.addEvents([purchase]), { status: 403 });
  await client.addEvents([purchase]);
  const row = (await client.insights(2)).scenarios.find(({ scenario }) => scenario === "search");
  assert.deepEqual([row?.impressions, row?.clicks, row?.value], [4, 1, 19]);
});
