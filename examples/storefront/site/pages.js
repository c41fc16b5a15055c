// The shop's four pages. Each makes one call to Shortlist, and goes on selling if that fails.

import { ShortlistError } from "shortlist-client";
import { backend, button, card, cart, element, money, picture, productOf, shelf } from "./shop.js";
import { client, reporter, track } from "./shortlist.js";

const main = document.querySelector("main");

const cardsOf = (answer) =>
  answer.items.map(({ id, fields }) => track(card({ id, ...fields }), answer, id));

/** Show rows, given by heading. No product is in two of them. */
async function showRows(shared, rows) {
  const page = await client.page({ k: 6, ...shared, rows: Object.values(rows) });
  for (const [index, heading] of Object.keys(rows).entries()) {
    if (page.rows[index].items.length) main.append(shelf(heading, cardsOf(page.rows[index])));
  }
}

function homePage() {
  return showRows(
    {},
    {
      "For you": { scenario: "home" },
      "Small gifts": { scenario: "small-gifts" },
      "New in": { scenario: "new-in" },
    },
  );
}

async function searchPage(query) {
  document.querySelector("[name=q]").value = query;
  const results = shelf(`Results for “${query}”`, []);

  async function showFrom(cursor) {
    const answer = await client.retrieve({ scenario: "search", query, k: 12, cursor });
    main.append(results);
    results.querySelector(".cards").append(...cardsOf(answer));
    if (!results.querySelector(".card")) results.append(element("p", {}, "Nothing matches."));
    if (!answer.cursor) return;
    const more = button("Show more", () => {
      more.remove();
      showFrom(answer.cursor).catch(showFailure);
    });
    results.append(more);
  }
  await showFrom("");
}

async function productPage(id) {
  const product = await productOf(id);
  const add = button(product.in_stock ? "Add to cart" : "Sold out", () => {
    cart.items = [...cart.items, id];
    reporter.add({ type: "cart", item: id });
  });
  add.disabled = !product.in_stock;
  const details = [element("h1", {}, product.title), element("p", {}, money(product.price)), add];
  main.append(element("article", {}, picture(product), element("div", {}, ...details)));
  reporter.add({ type: "view", item: id });
  await showRows(
    { seed: id, scenario: "product-page" },
    {
      "Similar products": {},
      [`More from ${product.brand}`]: { filter: { brand: { $eq: { $seed: "brand" } } } },
    },
  );
}

async function cartPage() {
  const items = cart.items;
  if (!items.length) return main.append(element("h1", {}, "Your cart is empty"));
  const lines = (await Promise.all(items.map(productOf))).map(({ title, price }) =>
    element("li", {}, element("span", {}, title), element("strong", {}, money(price))),
  );
  const buy = button("Check out", () => {
    buy.disabled = true;
    checkOut(items).catch(showFailure);
  });
  main.append(element("h1", {}, "Your cart"), element("ul", {}, ...lines), buy);
  await showRows({ seed: items }, { "Goes well with": { scenario: "cart" } });
}

async function checkOut(items) {
  const { order, total } = await backend("/orders", { items });
  cart.items = [];
  const receipt = element("p", {}, `Order ${order} came to ${money(total)}.`);
  main.replaceChildren(element("h1", {}, "Thank you"), receipt);
}

async function showFailure(error) {
  console.warn(error);
  if (error instanceof ShortlistError) {
    main.append(shelf("Staff picks", (await backend("/picks")).map(card)));
  } else {
    main.append(element("p", { role: "alert" }, error.message));
  }
}

async function showPage(address) {
  if (address.has("q")) return searchPage(address.get("q"));
  if (address.has("product")) return productPage(address.get("product"));
  return address.has("cart") ? cartPage() : homePage();
}

cart.showCount();
showPage(new URLSearchParams(location.search)).catch(showFailure);
