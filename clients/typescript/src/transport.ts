/** How a call is sent: its bearer, its deadline and its retries. */

import { errorOf, InputError, ShortlistError, UnavailableError } from "./errors.js";

export interface ClientOptions {
  /** By default, http://127.0.0.1:8080. In a browser it may be a path, such as "/recs". */
  url?: string | undefined;
  /** An API key. It belongs in a backend, and never in a browser. */
  key?: string | undefined;
  /** A browser token, or a function that gets one. That is called again when the token expires. */
  token?: string | (() => string | Promise<string>) | undefined;
  /** For a call with all its retries. By default, 10,000. */
  timeoutMs?: number | undefined;
  /** By default, 2. */
  retries?: number | undefined;
  /** A `fetch` of your own can add a proxy, a header or tracing. */
  fetch?: typeof fetch | undefined;
}

export interface CallOptions {
  /** Cancels the call, which then throws the signal's reason. */
  signal?: AbortSignal | undefined;
  /** In place of the client's. */
  timeoutMs?: number | undefined;
  /** In a browser, lets a small call outlive its page. */
  keepalive?: boolean | undefined;
}

const FIRST_PAUSE_MS = 50;
const LONGEST_TIMER_MS = 2 ** 31 - 1;

/** Sends calls to one server. Every call of the API is safe to repeat. */
export class Transport {
  readonly #url: string;
  readonly #options: ClientOptions;
  #token: Promise<string> | undefined;

  constructor(options: ClientOptions) {
    const url = options.url ?? "http://127.0.0.1:8080";
    if (!/^(https?:\/\/|\/)/.test(url)) {
      throw new InputError("The URL must start with http:// or https://, or be a path.");
    }
    if (options.key && options.token) throw new InputError("Give a key or a token, not both.");
    this.#url = url.replace(/\/$/, "");
    this.#options = options;
  }

  async send<Result>(
    method: string,
    path: string,
    body: unknown,
    options: CallOptions = {},
  ): Promise<Result> {
    const text = body === undefined ? null : JSON.stringify(body, refuseNonFinite);
    const timeoutMs = options.timeoutMs ?? this.#options.timeoutMs ?? 10_000;
    const ending = new AbortController();
    const cancel = () => ending.abort(options.signal?.reason);
    options.signal?.throwIfAborted();
    options.signal?.addEventListener("abort", cancel);
    const timer = setTimeout(
      () => ending.abort(new UnavailableError(`Shortlist did not answer in ${timeoutMs} ms.`)),
      Math.min(timeoutMs, LONGEST_TIMER_MS),
    );
    const request = { method, body: text, signal: ending.signal, keepalive: !!options.keepalive };
    try {
      const attempts = this.#attempts(path, request, performance.now() + timeoutMs);
      // The race also ends a pause, and the wait for a token.
      return (await Promise.race([rejectionOf(ending.signal), attempts])) as Result;
    } finally {
      clearTimeout(timer);
      options.signal?.removeEventListener("abort", cancel);
    }
  }

  async #attempts(path: string, request: RequestInit, deadline: number): Promise<unknown> {
    let mayRenew = typeof this.#options.token === "function";
    for (let failures = 0; ; ) {
      const token = this.#bearer();
      const forgetToken = () => {
        if (this.#token === token) this.#token = undefined; // Or another call has renewed it.
      };
      request.signal?.addEventListener("abort", forgetToken); // It may never arrive.
      const bearer = await token;
      request.signal?.removeEventListener("abort", forgetToken);
      const outcome = await this.#attempt(path, request, bearer);
      if (!outcome.error) return outcome.body;
      request.signal?.throwIfAborted();
      if (outcome.error.status === 401 && mayRenew) {
        mayRenew = false;
        forgetToken();
        continue;
      }
      // With jitter, so that the callers who were refused together do not return together.
      const backoffMs = FIRST_PAUSE_MS * 2 ** failures * (0.5 + Math.random());
      const pauseMs = (outcome.retryAfterMs ?? 0) + backoffMs;
      failures += 1;
      const mayRetry =
        failures <= (this.#options.retries ?? 2) && performance.now() + pauseMs < deadline;
      if (!(mayRetry && outcome.error instanceof UnavailableError)) throw outcome.error;
      await new Promise((resolve) => setTimeout(resolve, pauseMs));
    }
  }

  async #attempt(path: string, request: RequestInit, bearer: string): Promise<Outcome> {
    const headers: Record<string, string> = { "Content-Type": "application/json" };
    // A secret read from a file often ends in a line break.
    if (bearer.trim()) headers.Authorization = `Bearer ${bearer.trim()}`;
    const send = this.#options.fetch ?? fetch;
    let response: Response;
    let body: unknown;
    try {
      // Following a redirect would turn a POST into a GET, and drop its body.
      response = await send(this.#url + path, { ...request, headers, redirect: "manual" });
      body = parseJson(await response.text());
    } catch (cause) {
      return { error: new UnavailableError("Shortlist could not be reached.", { cause }) };
    }
    if (!response.ok) {
      const retryAfterMs = 1000 * Number(response.headers.get("Retry-After")) || 0;
      return { error: errorOf(response.status, body), retryAfterMs };
    }
    if (body instanceof Object) return { body };
    return { error: new ShortlistError("The answer is not Shortlist's. Check the client's URL.") };
  }

  /** Calls that run together share one token, and a failure to get it is not remembered. */
  #bearer(): string | Promise<string> {
    const { key, token } = this.#options;
    if (typeof token !== "function") return token || key || "";
    this.#token ??= Promise.resolve()
      .then(token)
      .catch((error) => {
        this.#token = undefined;
        throw error;
      });
    return this.#token;
  }
}

interface Outcome {
  body?: unknown;
  error?: ShortlistError;
  retryAfterMs?: number;
}

function rejectionOf(signal: AbortSignal): Promise<never> {
  return new Promise((_, reject) => signal.addEventListener("abort", () => reject(signal.reason)));
}

/** JSON would spell NaN as null, which clears a field or drops a limit. */
function refuseNonFinite(key: string, value: unknown): unknown {
  if (typeof value === "number" && !Number.isFinite(value)) {
    throw new InputError(`\`${key}\` is ${value}, which JSON cannot hold.`);
  }
  return value;
}

function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}
