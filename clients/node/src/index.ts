export { Client } from "./client.js";
export type { CallOptions, ClientOptions, ModelMetadata } from "./client.js";
export { CallError } from "./errors.js";
export type { ErrorCode } from "./errors.js";
export type { Tls } from "./transports.js";
export { tensor } from "./values.js";
export type { ElementType, Tensor, Value } from "./values.js";
