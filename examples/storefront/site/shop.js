// The parts of the shop that have nothing to do with Shortlist: its backend, its cart and its HTML.

export async function backend(path, body) {
  const headers = { "Content-Type": "application/json" };
  const post = body && { method: "POST", headers, body: JSON.stringify(body) };
  const response = await fetch(path, post);
  if (!response.ok) throw new Error(`The shop answered ${response.status}.`);
  return response.json();
}

export const productOf = (id) => backend(`/products/${encodeURIComponent(id)}`);

export const cart = {
  get items() {
    return JSON.parse(localStorage.getItem("cart") ?? "[]");
  },
  set items(ids) {
    localStorage.setItem("cart", JSON.stringify(ids));
    this.showCount();
  },
  showCount() {
    document.querySelector("#cart").textContent = `Cart (${this.items.length})`;
  },
};

export const money = new Intl.NumberFormat("en", { style: "currency", currency: "USD" }).format;

/** Strings among the children become text, and never markup. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

/** The demo has no photographs, so each category has a colour. */
export function picture({ category }) {
  const tile = element("div", { className: "picture" }, category);
  const hue = [...category].reduce((sum, letter) => sum * 31 + letter.charCodeAt(0), 0) % 360;
  tile.style.setProperty("--hue", hue);
  return tile;
}

export function card(product) {
  return element(
    "a",
    { className: "card", href: `/?product=${encodeURIComponent(product.id)}` },
    picture(product),
    element("span", { className: "title" }, product.title),
    element("strong", { className: "price" }, money(product.price)),
  );
}

export function shelf(heading, cards) {
  const grid = element("div", { className: "cards" }, ...cards);
  return element("section", { ariaLabel: heading }, element("h2", {}, heading), grid);
}
