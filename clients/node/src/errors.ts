export const REQUEST_ID = "x-ms-request-id";

/** gRPC's names, over REST too. */
const CODES_BY_HTTP_STATUS = {
  400: "INVALID_ARGUMENT",
  401: "UNAUTHENTICATED",
  403: "PERMISSION_DENIED",
  404: "NOT_FOUND",
  408: "DEADLINE_EXCEEDED",
  409: "FAILED_PRECONDITION",
  413: "RESOURCE_EXHAUSTED",
  429: "UNAVAILABLE",
  431: "RESOURCE_EXHAUSTED",
  503: "UNAVAILABLE",
  504: "DEADLINE_EXCEEDED",
} as const;

export type ErrorCode =
  | (typeof CODES_BY_HTTP_STATUS)[keyof typeof CODES_BY_HTTP_STATUS]
  | "INTERNAL"
  | "CONNECTION_FAILED";

export class CallError extends Error {
  override readonly name = "CallError";

  constructor(
    readonly code: ErrorCode,
    message: string,
    /** Finds the call in the server's log. */
    readonly requestId?: string,
    readonly retryAfterMs?: number,
  ) {
    super(message);
  }
}

/** For an HTTP status, or the name of a gRPC one. */
export function errorCode(status: number | string): ErrorCode {
  const known = Object.entries(CODES_BY_HTTP_STATUS).find((row) => row.includes(String(status)));
  return known?.[1] ?? "INTERNAL";
}
