/** The calls of the HTTP API. */

import { InputError } from "./errors.js";
import { type CallOptions, type ClientOptions, Transport } from "./transport.js";
import type {
  Answer,
  Id,
  ItemChange,
  PageAnswer,
  PageRequest,
  RetrieveRequest,
  Schemas,
  UserChange,
  UserEvent,
} from "./types.js";

/** A client of one server, for Node and browsers. */
export class Client {
  readonly #transport: Transport;

  constructor(options: ClientOptions = {}) {
    this.#transport = new Transport(options);
  }

  /** The best k items. */
  retrieve(request: RetrieveRequest = {}, options?: CallOptions): Promise<Answer> {
    return this.#transport.send("POST", "/v1/retrieve", request, options);
  }

  /** An answer for each of `rows`, with no item in two. The other fields hold for every row. */
  page(request: PageRequest, options?: CallOptions): Promise<PageAnswer> {
    return this.#transport.send("POST", "/v1/page", request, options);
  }

  /** The likeliest users for the `seed` items. */
  audience(
    request: Schemas["AudienceRequest"],
    options?: CallOptions,
  ): Promise<Schemas["Audience"]> {
    return this.#transport.send("POST", "/v1/audience", request, options);
  }

  /** Record what users did. An event with no id is given one, so a retry counts once. */
  addEvents(
    events: readonly UserEvent[],
    options?: CallOptions,
  ): Promise<Schemas["AcceptedEvents"]> {
    return this.#transport.send("POST", "/v1/events", { events: events.map(withId) }, options);
  }

  /** Add items, or change their fields or vectors. With `create: false`, each must exist. */
  putItems(
    items: readonly ItemChange[],
    options?: CallOptions & { create?: boolean },
  ): Promise<Schemas["Accepted"]> {
    return this.#transport.send("PUT", "/v1/items", { items, create: options?.create }, options);
  }

  /** An item's fields. Throws NotFoundError. */
  getItem(id: Id, options?: CallOptions): Promise<Schemas["ItemRecord"]> {
    return this.#byId("GET", "/v1/items", id, options);
  }

  /** Never return this item, until it is put again. */
  deleteItem(id: Id, options?: CallOptions): Promise<Schemas["Accepted"]> {
    return this.#byId("DELETE", "/v1/items", id, options);
  }

  /** Change users' fields, follows and aliases. */
  putUsers(users: readonly UserChange[], options?: CallOptions): Promise<Schemas["Accepted"]> {
    return this.#transport.send("PUT", "/v1/users", { users }, options);
  }

  /** A user's fields and history. Throws NotFoundError. */
  getUser(id: Id, options?: CallOptions): Promise<Schemas["UserRecord"]> {
    return this.#byId("GET", "/v1/users", id, options);
  }

  /** Erase a user's past, and keep it out of every release. */
  eraseUser(id: Id, options?: CallOptions): Promise<Schemas["Accepted"]> {
    return this.#byId("DELETE", "/v1/users", id, options);
  }

  /** What is being served, and the last minute's latency against the budget. */
  status(options?: CallOptions): Promise<Schemas["Status"]> {
    return this.#transport.send("GET", "/v1/status", undefined, options);
  }

  /** A report on each experiment of shortlist.toml. */
  experiments(options?: CallOptions): Promise<Schemas["ExperimentReports"]> {
    return this.#transport.send("GET", "/v1/experiments", undefined, options);
  }

  /** Each scenario's impressions, clicks, conversions and attributed value, by day. */
  insights(days = 30, options?: CallOptions): Promise<Schemas["Insights"]> {
    return this.#transport.send("GET", `/v1/insights?days=${days}`, undefined, options);
  }

  /** Some users and items, to try requests with. */
  sample(count = 10, options?: CallOptions): Promise<Schemas["Sample"]> {
    return this.#transport.send("GET", `/v1/sample?count=${count}`, undefined, options);
  }

  async #byId<Result>(
    method: string,
    path: string,
    id: Id,
    options?: CallOptions,
  ): Promise<Result> {
    // `fetch` reads these as steps of the path, however they are escaped.
    if (id === "." || id === "..") throw new InputError(`fetch cannot send the id "${id}".`);
    return this.#transport.send(method, `${path}/${encodeURIComponent(id)}`, undefined, options);
  }
}

/** The server knows by the prefix that the id is only for retries. It need not be secret. */
export function withId(event: UserEvent): UserEvent {
  const digits = () => Math.random().toString(36).slice(2);
  return { ...event, id: event.id ?? `generated-${digits()}${digits()}` };
}
