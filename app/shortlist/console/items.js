// How an item is described: its title, the fields worth showing, and its picture.

import * as format from "./format.js";
import { server } from "./server.js";

const DETAILS = 4;
const PICTURE_NAME = /image|img|photo|picture|thumb|poster|cover/i;
const PICTURE_PATH = /\.(avif|gif|jpe?g|png|svg|webp)$/i;

export const titleOf = (id, fields, { title }) => fields?.[title] || id;

/** [name, text] for each of the `wanted` fields, and then for the first few others that it has. */
export function detailsOf(fields = {}, catalogue, wanted = []) {
  const isShown = (name) => name !== "id" && name !== catalogue.title;
  const others = Object.keys(fields).filter(
    (name) => isShown(name) && fields[name] != null && !webAddress(fields[name]),
  );
  const names = new Set([...wanted.filter(isShown), ...others.slice(0, DETAILS)]);
  return [...names].map((name) => [name, format.field(fields[name], catalogue.fields[name])]);
}

export const summaryOf = (id, fields, catalogue) =>
  [id, ...detailsOf(fields, catalogue).map(([, text]) => text)].join(" · ");

/** The URL of its picture, if it has one. One that the operator allows comes first. */
export function pictureOf(fields = {}) {
  const urls = Object.entries(fields).flatMap(([name, value]) => {
    const url = webAddress(value);
    return url && (PICTURE_NAME.test(name) || PICTURE_PATH.test(url.pathname)) ? [url] : [];
  });
  return urls.find(isAllowed) ?? urls[0];
}

export const isAllowed = (url) =>
  server.value.image_origins.some((origin) => URL.parse(origin)?.origin === url.origin);

function webAddress(value) {
  const [first] = [value].flat();
  return /^https?:\/\//i.test(first) ? URL.parse(first) : null;
}
