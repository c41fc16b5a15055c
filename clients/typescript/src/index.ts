/** The client of Shortlist's HTTP API, for Node and browsers. */

export { Client } from "./client.js";
export {
  AccessError,
  InputError,
  NotFoundError,
  ShortlistError,
  UnavailableError,
} from "./errors.js";
export { Reporter, type ReporterOptions } from "./reporter.js";
export type { CallOptions, ClientOptions } from "./transport.js";
export type * from "./types.js";
