// The page's connection to Shortlist: a client with the visitor's token, and a reporter of events.

import { Client, Reporter } from "shortlist-client";
import { backend } from "./shop.js";

const session = await backend("/session", {});
const unused = [session.token];

export const client = new Client({
  url: session.url,
  // The client calls this for its first token, and again whenever that has expired.
  token: async () => unused.pop() ?? (await backend("/session", {})).token,
  timeoutMs: 3000,
});

export const reporter = new Reporter(client, session.user);

/** Report an impression when half of the card is on screen, and a click when it is followed. */
export function track(card, answer, id) {
  const observer = new IntersectionObserver(
    (entries) => entries.some((entry) => entry.isIntersecting) && reporter.shown(answer, [id]),
    { threshold: 0.5 },
  );
  observer.observe(card);
  card.addEventListener("click", () => reporter.clicked(answer, id));
  return card;
}
