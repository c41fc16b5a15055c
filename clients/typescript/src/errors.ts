/** The errors that the client throws. They have the same names and meanings as in Python. */

/** The base of the others, and a fault of the server. */
export class ShortlistError extends Error {
  override name = "ShortlistError";
  /** The HTTP status, if there was an answer. */
  status?: number;
  /** What to look for in the server's log. */
  requestId?: string | undefined;
}

/** The call was wrong, so sending it again will not help. */
export class InputError extends ShortlistError {
  override name = "InputError";
}

/** The key or the token is missing or bad, or does not allow the call. */
export class AccessError extends ShortlistError {
  override name = "AccessError";
}

/** There is no item or user with that id. */
export class NotFoundError extends ShortlistError {
  override name = "NotFoundError";
}

/** The server was busy, slow or out of reach, even after the retries. */
export class UnavailableError extends ShortlistError {
  override name = "UnavailableError";
}

/** The error for an answer that is not a success. It may also come from a proxy. */
export function errorOf(status: number, body: unknown): ShortlistError {
  const { detail, request_id } = Object(body) as { detail?: unknown; request_id?: string | null };
  const isOurs = typeof detail === "string" && Object(body).status === status;
  const message = isOurs ? detail : `The answer was ${status}, and not from Shortlist.`;
  const error = new (errorType(status, isOurs))(message);
  error.status = status;
  error.requestId = request_id ?? undefined;
  return error;
}

function errorType(status: number, isOurs: boolean): typeof ShortlistError {
  if (status === 401 || status === 403) return AccessError;
  if (status === 404) return isOurs ? NotFoundError : ShortlistError; // The item may well exist.
  if ([408, 429, 502, 503, 504].includes(status)) return UnavailableError;
  return status >= 400 && status < 500 ? InputError : ShortlistError;
}
