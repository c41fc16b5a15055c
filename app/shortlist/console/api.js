// Calls to the server. Paths are relative, since a mounted app has a prefix.

import { state } from "./state.js";

const TIMEOUT_MS = 120_000; // A promotion checks every byte of a release.
const PROXY_STATUSES = [502, 503, 504];

let key = ""; // Never stored: a mounted app shares its origin with other people's scripts.

/** Whether the server wants a key that the page does not have. */
export const isLocked = state(false);

export const hasKey = () => key !== "";

export function useKey(text) {
  key = String.fromCharCode(...new TextEncoder().encode(text.trim())); // A header holds bytes.
}

/** A failure to show to the user. Its status is 0 if the server gave no answer. */
export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
    this.isTemporary = status === 0 || status >= 500;
  }
}

export const get = (path, query, timeoutMs) =>
  call(query ? `${path}?${new URLSearchParams(query)}` : path, {}, timeoutMs);
export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });

async function call(path, options, timeoutMs = TIMEOUT_MS) {
  const [sentKey, signal] = [key, AbortSignal.timeout(timeoutMs)];
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const unanswered = () => {
    throw new Problem(
      0,
      `The server ${signal.aborted ? "is not answering" : "cannot be reached"}.`,
    );
  };
  const response = await fetch(path, { ...options, headers, signal, cache: "no-store" }).catch(
    unanswered,
  );
  if (response.ok) return response.json().catch(unanswered);

  const { status } = response;
  const { detail } = await response.json().catch(() => ({})); // A proxy's error is not JSON.
  if (sentKey === key && (status === 401 || (status === 403 && hasKey()))) isLocked.set(true);
  const sender = PROXY_STATUSES.includes(status) ? "cannot be reached. Its proxy " : "";
  throw new Problem(status, detail ?? `The server ${sender}answered with ${status}.`);
}
