import { setTimeout as sleep } from "node:timers/promises";

import { CallError } from "./errors.js";
import type { GetModelMetadataResponse__Output } from "./generated/onnxruntime/server/GetModelMetadataResponse.js";
import type { PredictionServiceClient } from "./generated/onnxruntime/server/PredictionService.js";
import type { PredictResponse__Output } from "./generated/onnxruntime/server/PredictResponse.js";
import { type TaskInput, writeTaskBody } from "./tasks.js";
import { type Access, type Tls, callGrpc, jsonBody, openStub, post } from "./transports.js";
import {
  type EncodedFiles,
  type Tensor,
  type Value,
  nativeBuffer,
  readTensor,
  readValue,
  writeValue,
} from "./values.js";

export interface ClientOptions {
  apiKey?: string;
  tls?: Tls;
  /** For a whole call, retries included. The default is a minute. */
  timeoutMs?: number;
  /** More attempts to make while the server is overloaded or loading. The default is 4. */
  retries?: number;
}

export interface CallOptions {
  /** A number, or a label of the model's release. */
  version?: number | string;
  /** Where the model's traffic is split, calls with the same key get the same version. */
  routingKey?: string;
  timeoutMs?: number;
}

/** For a model with state. With a `number`, from 1, a step that got no reply can safely be sent again. */
export interface SequenceStep {
  id: string | number;
  start?: boolean;
  end?: boolean;
  number?: number;
}

export type ModelMetadata = GetModelMetadataResponse__Output;

const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 8000;
const LONGEST_TIMEOUT_MS = 20 * 24 * 3600_000; // Timers overflow not far beyond.

/** Tensors go to a grpc:// or grpcs:// address, and tasks to an http:// or https:// one. */
export class Client {
  readonly #url: URL;
  readonly #access: Access;
  readonly #timeoutMs: number;
  readonly #retries: number;
  readonly #stub?: PredictionServiceClient;

  constructor(url: string, { apiKey, tls, timeoutMs = 60_000, retries = 4 }: ClientOptions = {}) {
    if (!/^(grpc|http)s?:\/\/./.test(url)) {
      throw new TypeError(
        `'${url}' is not an address such as grpc://localhost:50051 or http://localhost:8001`,
      );
    }
    this.#url = new URL(url.endsWith("/") ? url : `${url}/`);
    if (tls && !this.#url.protocol.endsWith("s:")) {
      throw new TypeError(`tls is given, but '${url}' is plain text; use grpcs:// or https://`);
    }
    // gRPC's own complaint about a bad header would quote the key.
    if (apiKey && /[^ -~]/.test(apiKey)) throw new TypeError("apiKey must be printable ASCII");
    this.#access = { headers: apiKey ? { authorization: `Bearer ${apiKey}` } : {}, tls: tls ?? {} };
    this.#timeoutMs = timeoutMs;
    this.#retries = retries;
    if (url.startsWith("grpc")) this.#stub = openStub(this.#url, this.#access.tls);
  }

  /** The named outputs, or all. `Outputs` is the caller's word for their types, and is not checked. */
  async predict<Outputs extends { [Name in keyof Outputs]: Value } = Record<string, Tensor>>(
    model: string,
    inputs: Record<string, Value | EncodedFiles>,
    options: CallOptions & { outputs?: string | string[]; sequence?: SequenceStep } = {},
  ): Promise<Outputs> {
    const stub = this.#grpcStub();
    if (Array.isArray(inputs) || typeof inputs?.type === "string") {
      throw new TypeError("inputs must be an object of tensors by input name, which metadata() lists");
    }
    const written = Object.entries(mapValues(inputs, writeValue));
    const request = {
      ...modelChoice(model, options),
      outputFilter: [options.outputs ?? []].flat(),
      inputs: Object.fromEntries(
        written.flatMap(([name, { tensor }]) => (tensor ? [[name, tensor]] : [])),
      ),
      values: Object.fromEntries(written.filter(([, { tensor }]) => !tensor)),
    };
    const headers = { ...this.#routed(options.routingKey).headers, ...sequenceHeaders(options.sequence) };
    const access = { ...this.#access, headers };
    const reply = await this.#retrying(options, (deadline) =>
      callGrpc<PredictResponse__Output>(
        (...rest) => stub.predict(request, ...rest),
        access,
        deadline,
      ),
    );
    return {
      ...mapValues(reply.outputs, readTensor),
      ...mapValues(reply.values, readValue),
    } as Outputs;
  }

  /** The model's inputs, outputs and properties. */
  async metadata(model: string, options: CallOptions = {}): Promise<ModelMetadata> {
    const stub = this.#grpcStub();
    const request = modelChoice(model, options);
    return this.#retrying(options, (deadline) =>
      callGrpc<ModelMetadata>(
        (...rest) => stub.getModelMetadata(request, ...rest),
        this.#access,
        deadline,
      ),
    );
  }

  /** One vector for each text. */
  async embed(
    model: string,
    texts: string[],
    options: CallOptions & { truncate?: boolean } = {},
  ): Promise<Float32Array[]> {
    if (this.#stub) throw new TypeError("embeddings need the server's http:// address");
    const url = new URL("v1/embeddings", this.#url);
    const request = {
      model: options.version === undefined ? model : `${model}:${options.version}`,
      input: texts,
      truncate: options.truncate,
      encoding_format: "base64",
    };
    const access = this.#routed(options.routingKey);
    const { data } = await this.#retrying(options, (deadline) =>
      post<{ data: { embedding: string }[] }>(url, jsonBody(request), access, deadline),
    );
    return data.map(
      (row) => new Float32Array(nativeBuffer(Buffer.from(row.embedding, "base64"), 4)),
    );
  }

  /**
   * The model's labels, entities, boxes or vector; for an array, an array of them. Other options
   * are the task's parameters, such as `top_k`. `Answer` is the caller's word, and is not checked.
   */
  async runTask<Answer = unknown>(
    model: string,
    inputs: TaskInput,
    { version, routingKey, timeoutMs, ...parameters }: CallOptions & Record<string, unknown> = {},
  ): Promise<Answer> {
    if (this.#stub) {
      throw new TypeError(
        "tasks are served over REST; make a client with the server's http:// address, such as " +
          "http://localhost:8001. Over gRPC, predict() takes tensor([bytes]) and gives tensors",
      );
    }
    const kind = /^[a-z]/i.test(String(version)) ? "labels" : "versions";
    const versioned = version === undefined ? "" : `/${kind}/${encodeURIComponent(version)}`;
    const url = new URL(`models/${encodeURIComponent(model)}${versioned}`, this.#url);
    const [body, answerOf] = await writeTaskBody(inputs, parameters);
    const reply = await this.#retrying({ timeoutMs }, (deadline) =>
      post<unknown[]>(url, body, this.#routed(routingKey), deadline),
    );
    return answerOf(reply) as Answer;
  }

  close(): void {
    this.#stub?.close();
  }

  #routed(key?: string) {
    if (key === undefined) return this.#access;
    if (!/^[!-~]([ -~]*[!-~])?$/.test(key)) throw new TypeError("routingKey must be ASCII text without outer spaces");
    return { ...this.#access, headers: { ...this.#access.headers, "x-routing-key": key } };
  }

  #grpcStub(): PredictionServiceClient {
    if (!this.#stub) throw new TypeError("tensors and metadata need the server's grpc:// address");
    return this.#stub;
  }

  /** A broken connection is not retried: the request itself may be what crashed the worker. */
  async #retrying<T>(options: CallOptions, attempt: (deadline: number) => Promise<T>): Promise<T> {
    const timeoutMs = options.timeoutMs ?? this.#timeoutMs;
    // gRPC would throw where no caller can catch it.
    if (!(timeoutMs > 0)) throw new TypeError(`timeoutMs is ${timeoutMs}; expected a number above 0`);
    const deadline = Date.now() + Math.min(timeoutMs, LONGEST_TIMEOUT_MS);
    for (let retried = 0; ; retried++) {
      try {
        return await attempt(deadline);
      } catch (error) {
        if (!(error instanceof CallError && error.code === "UNAVAILABLE")) throw error;
        // The random part keeps callers that were refused together from returning together.
        const backoffMs = Math.min(FIRST_PAUSE_MS * 2 ** retried, LONGEST_PAUSE_MS);
        const pauseMs = (error.retryAfterMs ?? 0) + (backoffMs * (1 + Math.random())) / 2;
        if (retried >= this.#retries || Date.now() + pauseMs >= deadline) throw error;
        await sleep(pauseMs);
      }
    }
  }
}

function sequenceHeaders(step?: SequenceStep): Record<string, string> {
  if (!step) return {};
  // Otherwise two ids could become one: a header loses its outer spaces, and a large number its last digits.
  const { id } = step;
  if (!(typeof id === "string" ? /^[!-~]([ -~]*[!-~])?$/.test(id) : Number.isSafeInteger(id))) {
    throw new TypeError("a sequence id must be a safe integer, or printable ASCII with no space at either end");
  }
  return {
    "x-sequence-id": String(id),
    "x-sequence-start": String(step.start ?? false),
    "x-sequence-end": String(step.end ?? false),
    "x-sequence-step": String(step.number ?? 0),
  };
}

function modelChoice(modelName: string, { version }: CallOptions) {
  return { modelName, modelVersion: version?.toString() };
}

function mapValues<From, To>(
  record: Record<string, From>,
  convert: (value: From, name: string) => To,
): Record<string, To> {
  return Object.fromEntries(
    Object.entries(record).map(([name, value]) => [name, convert(value, name)]),
  );
}
