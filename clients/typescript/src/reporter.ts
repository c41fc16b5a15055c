/** The reporter of one user's impressions and clicks, which sends them in batches. */

import { type Client, withId } from "./client.js";
import { InputError, UnavailableError } from "./errors.js";
import type { Answer, Id, UserEvent } from "./types.js";

export interface ReporterOptions {
  /** How long an impression waits for others to join it. By default, 1,000. */
  delayMs?: number;
  /** Told of each failure, since the reporter never throws one. By default, `console.warn`. */
  onError?: (error: unknown) => void;
}

/** A browser lets 64 kB outlive a page, which is about three of these batches. */
const BATCH_SIZE = 100;
const MAX_WAITING = 500;

/**
 * Impressions wait for a moment, and any other event is sent at once with those that wait. In a
 * browser, so is everything when the page is hidden or closed.
 */
export class Reporter {
  readonly #client: Client;
  readonly #user: Id;
  readonly #delayMs: number;
  readonly #onError: (error: unknown) => void;
  readonly #shown = new WeakMap<Answer, Set<string>>();
  readonly #sending = new Set<Promise<void>>();
  #waiting: UserEvent[] = [];
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(client: Client, user: Id, options: ReporterOptions = {}) {
    this.#client = client;
    this.#user = user;
    this.#delayMs = options.delayMs ?? 1000;
    this.#onError = options.onError ?? console.warn;
    globalThis.document?.addEventListener("visibilitychange", this.#onLeaving);
    globalThis.addEventListener?.("pagehide", this.#onLeaving);
  }

  /** Report that these items of an answer were seen: by default, all. Each counts once. */
  shown(answer: Answer, itemIds = answer.items.map((item) => item.id)): void {
    const shown = this.#shown.get(answer) ?? new Set();
    this.#shown.set(answer, shown);
    for (const id of itemIds) {
      if (!shown.has(id)) this.add({ type: "impression", ...placeIn(answer, id) });
      shown.add(id);
    }
  }

  /** Report a click on an item of an answer, and its impression if that is still missing. */
  clicked(answer: Answer, itemId: string): void {
    this.shown(answer, [itemId]);
    this.add({ ...placeIn(answer, itemId), type: "click", propensity: null });
  }

  /** Report any other event of this user, such as `{ type: "cart", item: "sku-0001" }`. */
  add(event: Omit<UserEvent, "user">): void {
    this.#waiting.push(withId({ ...event, user: this.#user }));
    if (event.type !== "impression" || this.#waiting.length === BATCH_SIZE) void this.flush();
    else this.#timer ??= setTimeout(() => this.flush(), this.#delayMs);
  }

  /** Send what waits. It resolves when every batch so far has been answered, or has failed. */
  async flush(): Promise<void> {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    while (this.#waiting.length) {
      const sending = this.#send(this.#waiting.splice(0, BATCH_SIZE));
      this.#sending.add(sending);
      void sending.finally(() => this.#sending.delete(sending));
    }
    await Promise.all(this.#sending);
  }

  /** Flush, and stop listening to the page. Call it when the user logs in or out. */
  close(): Promise<void> {
    globalThis.document?.removeEventListener("visibilitychange", this.#onLeaving);
    globalThis.removeEventListener?.("pagehide", this.#onLeaving);
    return this.flush();
  }

  readonly #onLeaving = () => void this.flush();

  async #send(events: UserEvent[]): Promise<void> {
    try {
      await this.#client.addEvents(events, { keepalive: true });
    } catch (error) {
      // They go with the next batch. They keep their ids, so any that did arrive count once.
      if (error instanceof UnavailableError) {
        this.#waiting = [...events, ...this.#waiting].slice(-MAX_WAITING);
      }
      this.#onError(error);
    }
  }
}

/** What ties an event to the answer that showed its item. */
function placeIn(answer: Answer, id: string) {
  const index = answer.items.findIndex((item) => item.id === id);
  if (index < 0) throw new InputError(`The answer has no item "${id}".`);
  const propensity = answer.items[index]?.propensity ?? null;
  return { item: id, request_id: answer.request_id, position: index + 1, propensity };
}
