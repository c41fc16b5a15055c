// Figures as text. A missing one is a dash.

const orDash =
  (format) =>
  (value, ...rest) =>
    value == null ? "–" : format(value, ...rest);
const digits = (value, options) => value.toLocaleString("en", options).replace("-", "−");
const places = (count) => ({ minimumFractionDigits: count, maximumFractionDigits: count });

export const count = orDash((value) => digits(value));
export const brief = orDash((value) =>
  digits(value, { maximumSignificantDigits: value < 1 ? 2 : 3 }),
);
export const compact = orDash((value) => digits(value, { notation: "compact" }));
export const fixed = orDash((value, count = 2) => digits(value, places(count)));
export const signed = orDash((value, count = 2) =>
  digits(value, { ...places(count), signDisplay: "exceptZero" }),
);
export const ms = orDash((value) => `${brief(value)} ms`);
export const percent = orDash((share) => `${brief(100 * share)}%`);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
export const list = (texts) => new Intl.ListFormat("en-GB").format(texts);
export const day = orDash((time) =>
  new Date(time).toLocaleDateString("en", { dateStyle: "medium" }),
);
/** A calendar day, such as "2027-01-31", whatever the viewer's time zone. */
export const date = (text) =>
  new Date(text).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });
export const moment = orDash((time) =>
  new Date(time).toLocaleString("en", {
    dateStyle: "medium",
    timeStyle: "short",
    hourCycle: "h23",
  }),
);

/** The value of an item's field, of that kind. */
export const field = orDash((value, kind) =>
  kind === "time" ? moment(value).replace(/, 00:00$/, "") : [value].flat().join(", "),
);
