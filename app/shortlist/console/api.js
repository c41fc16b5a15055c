// Calls to the server. Paths are relative, since a mounted app has a prefix.

const TIMEOUT_MS = 120_000; // A promotion checks every byte of a release.

let key = ""; // Never stored: a mounted app shares its origin with other people's scripts.

export const hasKey = () => key !== "";

export function useKey(text) {
  key = String.fromCharCode(...new TextEncoder().encode(text.trim())); // A header holds bytes.
}

export class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
    this.needsKey = status === 401 || (status === 403 && hasKey());
  }
}

export const get = (path, query) => call(query ? `${path}?${new URLSearchParams(query)}` : path);
export const post = (path, body) => call(path, { method: "POST", body: JSON.stringify(body) });

/** One of the "users" or "items", or null if the server knows of none. */
export async function record(kind, id) {
  try {
    return await get(`v1/${kind}/${encodeURIComponent(id)}`);
  } catch (error) {
    if (error.status === 404) return null;
    throw error;
  }
}

/** Wraps `load`, so that `show` and `fail` hear only of its latest call. */
export function latestOnly(load, show, fail) {
  let latest = 0;
  return (...given) => {
    const turn = ++latest;
    const ifLatest = (action) => (result) => turn === latest && action(result);
    return load(...given).then(ifLatest(show), ifLatest(fail));
  };
}

async function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(path, { ...options, headers, signal, cache: "no-store" }).catch(
    () => {
      throw new Problem(0, "The server cannot be reached. Check that it is still running.");
    },
  );
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({})); // A proxy's error is not JSON.
  throw new Problem(response.status, detail ?? `The server answered with ${response.status}.`);
}
