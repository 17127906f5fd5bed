/** Typed arrays to and from protobuf. No value is ever cast. */

import { isUtf8 } from "node:buffer";
import { endianness } from "node:os";

import type {
  TensorProto,
  TensorProto__Output,
} from "./generated/onnxruntime/server/TensorProto.js";
import type { Value as WireValue, Value__Output } from "./generated/onnxruntime/server/Value.js";

/**
 * ONNX's number for each type, the array that holds it, and its field in a reply that is not raw.
 * Floats that JavaScript lacks are bit patterns, and types under a byte stay packed.
 */
const ELEMENTS = {
  float32: [1, Float32Array, "floatData"],
  uint8: [2, Uint8Array, "int32Data"],
  int8: [3, Int8Array, "int32Data"],
  uint16: [4, Uint16Array, "int32Data"],
  int16: [5, Int16Array, "int32Data"],
  int32: [6, Int32Array, "int32Data"],
  int64: [7, BigInt64Array, "int64Data"],
  bool: [9, Uint8Array, "int32Data"],
  float16: [10, Uint16Array, "int32Data"],
  float64: [11, Float64Array, "doubleData"],
  uint32: [12, Uint32Array, "uint64Data"],
  uint64: [13, BigUint64Array, "uint64Data"],
  bfloat16: [16, Uint16Array, "int32Data"],
  float8_e4m3fn: [17, Uint8Array, "int32Data"],
  float8_e4m3fnuz: [18, Uint8Array, "int32Data"],
  float8_e5m2: [19, Uint8Array, "int32Data"],
  float8_e5m2fnuz: [20, Uint8Array, "int32Data"],
  uint4: [21, Uint8Array, "int32Data"],
  int4: [22, Uint8Array, "int32Data"],
  float4_e2m1fn: [23, Uint8Array, "int32Data"],
  float8_e8m0fnu: [24, Uint8Array, "int32Data"],
  uint2: [25, Uint8Array, "int32Data"],
  int2: [26, Uint8Array, "int32Data"],
} as const;
const STRING = 8;

type NumericType = keyof typeof ELEMENTS;
/** The wire has one type for text and bytes: an output is `bytes` if any element is not UTF-8. */
export type ElementType = NumericType | "string" | "bytes";
type Data<T extends ElementType> = T extends NumericType
  ? (typeof ELEMENTS)[T][1]["prototype"]
  : T extends "bytes"
    ? Uint8Array[]
    : string[];

/** Row-major. Checking `type` narrows `data`. */
export type Tensor<T extends ElementType = ElementType> = {
  [K in T]: { type: K; shape: number[]; data: Data<K> };
}[T];

/** A tensor, a sequence, a map, or an absent optional. */
export type Value = Tensor | Value[] | { keys: Tensor; values: Tensor } | null;

/** Pictures as their files' bytes, for an input that takes them. */
export interface EncodedFiles {
  type: "string";
  shape: number[];
  data: Uint8Array[];
}

/** Those whose array is theirs by name. */
type PlainType = `${"u" | ""}int${8 | 16 | 32 | 64}` | "float32" | "float64" | "string";
type TypeOf<D> = { [T in PlainType]: D extends Data<T> ? T : never }[PlainType];

const NUMERIC_TYPES = Object.keys(ELEMENTS) as NumericType[];

/** The type is the array's own, and the shape is one axis unless given. */
export function tensor<D extends Data<NumericType | "string">>(
  data: D,
  shape?: number[],
): Tensor<TypeOf<D>>;
export function tensor(data: Uint8Array[], shape?: number[]): EncodedFiles;
export function tensor(data: ArrayLike<unknown>, shape: number[] = [data.length]): unknown {
  const type = NUMERIC_TYPES.find((each) => data instanceof ELEMENTS[each][1]) ?? "string";
  return { type, shape, data };
}

export function writeValue(value: Value | EncodedFiles, name: string): WireValue {
  if (value === null) return {};
  if (Array.isArray(value)) {
    return { sequence: { values: value.map((item) => writeValue(item, name)) } };
  }
  if (typeof value === "object" && "data" in value) return { tensor: writeTensor(value, name) };
  if (typeof value === "object" && !ArrayBuffer.isView(value) && value.keys?.data) {
    return {
      map: { keys: writeTensor(value.keys, name), values: writeTensor(value.values, name) },
    };
  }
  throw notATensor(name);
}

export function readValue(value: Value__Output): Value {
  if (value.tensor) return readTensor(value.tensor);
  if (value.sequence) return value.sequence.values.map(readValue);
  if (value.map)
    return { keys: readTensor(value.map.keys!), values: readTensor(value.map.values!) };
  return null;
}

export function readTensor(wire: TensorProto__Output): Tensor {
  const shape = wire.dims.map(Number);
  if (wire.dataType === STRING) {
    return wire.stringData.every((item) => isUtf8(item))
      ? { type: "string", shape, data: wire.stringData.map(String) }
      : { type: "bytes", shape, data: wire.stringData };
  }
  const type = NUMERIC_TYPES.find((each) => ELEMENTS[each][0] === wire.dataType);
  if (!type) throw new TypeError(`an output has the unknown element type ${wire.dataType}`);
  const [, ArrayType, field] = ELEMENTS[type];
  // 64-bit entries come as text, which typed arrays convert exactly.
  const source = wire.rawData
    ? nativeBuffer(wire.rawData, ArrayType.BYTES_PER_ELEMENT)
    : wire[field];
  return { type, shape, data: Reflect.construct(ArrayType, [source]) } as Tensor;
}

/** An aligned copy of little-endian elements, in this machine's order; or the other way round. */
export function nativeBuffer(bytes: Uint8Array, elementBytes: number): ArrayBuffer {
  const copy = new Uint8Array(bytes);
  if (endianness() === "BE") {
    for (let at = 0; at < copy.length; at += elementBytes) {
      copy.subarray(at, at + elementBytes).reverse();
    }
  }
  return copy.buffer;
}

function writeTensor({ type, shape, data }: Tensor | EncodedFiles, name: string): TensorProto {
  // protobuf.js would round a fraction down.
  if (!Array.isArray(shape) || !shape.every(Number.isSafeInteger)) {
    throw new TypeError(`the shape of input '${name}' must be a list of integers`);
  }
  if (type === "string" || type === "bytes") {
    if (!Array.isArray(data)) throw notATensor(name);
    const items: unknown[] = data;
    if (items.every((item) => item instanceof Uint8Array)) {
      return { dims: shape, dataType: STRING, stringData: items };
    }
    if (!items.every((item) => typeof item === "string")) throw notATensor(name);
    // Buffer would put U+FFFD in its place.
    if (items.some((text) => /\p{Surrogate}/u.test(text))) {
      throw new TypeError(`input '${name}' holds half of a surrogate pair`);
    }
    return { dims: shape, dataType: STRING, stringData: items.map((text) => Buffer.from(text)) };
  }
  if (!NUMERIC_TYPES.includes(type)) {
    throw new TypeError(`input '${name}' has the unknown type '${type}'`);
  }
  const [dataType, ArrayType] = ELEMENTS[type];
  if (!(data instanceof ArrayType)) {
    throw new TypeError(`input '${name}' is ${type}, so its data must be a ${ArrayType.name}`);
  }
  const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  const rawData = Buffer.from(nativeBuffer(bytes, data.BYTES_PER_ELEMENT));
  return { dims: shape, dataType, rawData };
}

function notATensor(name: string): TypeError {
  return new TypeError(
    `input '${name}' needs an element type and a shape, as in tensor(Float32Array.of(1, 2), [1, 2])` +
      "; a picture's bytes go as tensor([bytes])",
  );
}
