export { Client } from "./client.js";
export type { CallOptions, ClientOptions, ModelMetadata, SequenceStep } from "./client.js";
export { CallError } from "./errors.js";
export type { ErrorCode } from "./errors.js";
export type { DetectedObject, Entity, Label, Picture, TaskInput } from "./tasks.js";
export type { Tls } from "./transports.js";
export { tensor } from "./values.js";
export type { ElementType, EncodedFiles, Tensor, Value } from "./values.js";
