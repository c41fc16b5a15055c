// Builds elements. A string always becomes a text node, so nothing is ever parsed as markup.

const SVG = "http://www.w3.org/2000/svg";

/** html("p.note", { title, onclick }, ...children). The attributes may be left out. */
export const html = (selector, ...rest) =>
  build((tag) => document.createElement(tag), selector, rest);
export const svg = (selector, ...rest) =>
  build((tag) => document.createElementNS(SVG, tag), selector, rest);

/** Lists among the children are flattened, and null, undefined, false and "" are dropped. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

function build(create, selector, children) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  if (classes.length) element.classList.add(...classes);
  return fill(element, children);
}
