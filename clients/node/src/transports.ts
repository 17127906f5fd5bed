/** One attempt, over gRPC or HTTP. A deadline is in milliseconds, as `Date.now()` is. */

import http from "node:http";
import https from "node:https";
import { text } from "node:stream/consumers";
import { fileURLToPath } from "node:url";

import * as grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

import { CallError, REQUEST_ID, errorCode } from "./errors.js";
import type { PredictionServiceClient } from "./generated/onnxruntime/server/PredictionService.js";
import type { ProtoGrpcType } from "./generated/prediction_service.js";

/** PEM: `ca` replaces the default authorities; `cert` and `key` identify this client. */
export interface Tls {
  ca?: Buffer;
  cert?: Buffer;
  key?: Buffer;
}

export interface Access {
  headers: Record<string, string>;
  tls: Tls;
}

export interface Body {
  type: string;
  content: string | Buffer;
}

/** A stub's method, with its request filled in. */
type Method<Reply> = (
  metadata: grpc.Metadata,
  options: grpc.CallOptions,
  callback: grpc.requestCallback<Reply>,
) => grpc.ClientUnaryCall;

// These options must be those of the `generate` script, or the types would lie.
const schema = loadSync(fileURLToPath(new URL("prediction_service.proto", import.meta.url)), {
  longs: String,
  defaults: true,
  oneofs: true,
});
const { onnxruntime } = grpc.loadPackageDefinition(schema) as unknown as ProtoGrpcType;

export function openStub(url: URL, { ca, cert, key }: Tls): PredictionServiceClient {
  const credentials =
    url.protocol === "grpcs:"
      ? grpc.credentials.createSsl(ca, key, cert)
      : grpc.credentials.createInsecure();
  return new onnxruntime.server.PredictionService(url.host, credentials, {
    // The server's limits are the only ones; gRPC's default would refuse a reply over 4 MiB.
    "grpc.max_receive_message_length": -1,
    "grpc.max_send_message_length": -1,
    // By default a channel may go on failing for two minutes after its server is back.
    "grpc.max_reconnect_backoff_ms": 1000,
  });
}

export function callGrpc<Reply>(
  method: Method<Reply>,
  { headers }: Access,
  deadline: number,
): Promise<Reply> {
  const metadata = new grpc.Metadata();
  for (const [key, value] of Object.entries(headers)) metadata.set(key, value);
  return new Promise((resolve, reject) => {
    let initial: grpc.Metadata | undefined;
    method(metadata, { deadline }, (error, reply) => {
      if (!error) return resolve(reply!);
      const requestId = (
        initial?.get(REQUEST_ID)[0] ?? error.metadata.get(REQUEST_ID)[0]
      )?.toString();
      const code = errorCode(grpc.status[error.code]);
      // gRPC has one status for a refusal and for a broken connection. Only a refusal has this.
      const pause = error.metadata.get("retry-after")[0];
      const isLost = code === "UNAVAILABLE" && pause === undefined;
      const pauseMs = Number(pause) * 1000 || undefined;
      reject(new CallError(isLost ? "CONNECTION_FAILED" : code, error.details, requestId, pauseMs));
    }).on("metadata", (received) => (initial = received));
  });
}

export function jsonBody(document: unknown): Body {
  return { type: "application/json", content: JSON.stringify(document) };
}

/** Not `fetch`, which cannot be given certificates. */
export async function post<Reply>(
  url: URL,
  { type, content }: Body,
  { headers, tls }: Access,
  deadline: number,
): Promise<Reply> {
  const signal = AbortSignal.timeout(Math.max(0, Math.ceil(deadline - Date.now())));
  const options = { method: "POST", headers: { ...headers, "content-type": type } };
  let reply: http.IncomingMessage, body: string;
  try {
    reply = await new Promise((resolve, reject) => {
      (url.protocol === "https:" ? https : http)
        .request(url, { ...options, ...tls, signal }, resolve)
        .on("error", reject)
        .end(content);
    });
    body = await text(reply);
  } catch (error) {
    if (signal.aborted) throw new CallError("DEADLINE_EXCEEDED", "no answer in time");
    const { message, code } = error as NodeJS.ErrnoException;
    throw new CallError("CONNECTION_FAILED", `${url.origin}: ${message || code}`);
  }
  const parsed = parsedOrUndefined(body);
  if (reply.statusCode === 200 && parsed) return parsed;
  // Each family of routes has its own error body.
  const message = parsed?.error?.message ?? parsed?.error;
  throw new CallError(
    errorCode(reply.statusCode!),
    typeof message === "string" ? message : `HTTP ${reply.statusCode}: ${body.slice(0, 200)}`,
    reply.headers[REQUEST_ID]?.toString(),
    retryAfterMs(reply.headers["retry-after"] ?? ""),
  );
}

function parsedOrUndefined(body: string) {
  try {
    return JSON.parse(body);
  } catch {
    return undefined;
  }
}

function retryAfterMs(header: string): number | undefined {
  const ms = /^\d+$/.test(header) ? 1000 * Number(header) : Date.parse(header) - Date.now();
  return Number.isNaN(ms) ? undefined : Math.max(0, ms);
}
