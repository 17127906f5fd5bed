/** A task's texts or pictures as a request's body. The type alone says which they are. */

import { type FileHandle, readFile } from "node:fs/promises";
import { basename } from "node:path";
import { buffer } from "node:stream/consumers";
import { fileURLToPath } from "node:url";

import { type Body, jsonBody } from "./transports.js";

/** A file's bytes, its `file:` URL, or the open file. A string is always text. */
export type Picture = Uint8Array | ArrayBuffer | Blob | URL | FileHandle | AsyncIterable<Uint8Array>;
export type Text = string | { text: string; text_pair?: string };
export type TaskInput =
  | Text
  | Picture
  | readonly (Text | readonly string[])[]
  | readonly Picture[]
  | { query: string; texts: readonly string[] }
  | { source_sentence: string; sentences: readonly string[] };

export interface Label {
  label: string;
  score: number;
}

export interface DetectedObject extends Label {
  box: { xmin: number; ymin: number; xmax: number; ymax: number };
}

/** `start` and `end` count code points, as in `[...text].slice(start, end)`. */
export interface Entity {
  entity_group: string;
  score: number;
  word: string;
  start: number;
  end: number;
}

/** With the function that makes one answer of the reply for one input, and a list for a list. */
export async function writeTaskBody(
  inputs: TaskInput,
  parameters: Record<string, unknown>,
): Promise<[Body, (reply: unknown[]) => unknown]> {
  const isOne = !Array.isArray(inputs);
  const items: unknown[] = Array.isArray(inputs) ? inputs : [inputs];
  if (!items.some(isPicture)) {
    // One text's labels come in a list of their own, as Hugging Face's clients expect.
    const body = jsonBody({ inputs, parameters });
    return [body, (reply) => (isOne && Array.isArray(reply[0]) ? reply[0] : reply)];
  }
  const form = new FormData();
  form.append("parameters", JSON.stringify(parameters));
  for (const [at, item] of items.entries()) {
    if (!isPicture(item)) {
      throw new TypeError(`inputs[${at}] is no picture; name a file with pathToFileURL(...)`);
    }
    form.append("inputs", await contentOf(item), nameOf(item) || `inputs[${at}]`);
  }
  const encoded = new Response(form);
  const type = encoded.headers.get("content-type")!;
  // The server cannot tell one upload from a list of one.
  const answer = (reply: unknown[]) => (!isOne && items.length === 1 ? [reply] : reply);
  return [{ type, content: Buffer.from(await encoded.arrayBuffer()) }, answer];
}

function isPicture(item: unknown): item is Picture {
  if (typeof item !== "object" || item === null) return false;
  const isWhole = [Uint8Array, ArrayBuffer, Blob, URL].some((kind) => item instanceof kind);
  return isWhole || "readFile" in item || Symbol.asyncIterator in item;
}

async function contentOf(picture: Picture): Promise<Blob> {
  if (picture instanceof Blob) return picture;
  if (picture instanceof Uint8Array || picture instanceof ArrayBuffer) return new Blob([picture]);
  if (picture instanceof URL) {
    if (picture.protocol === "file:") return new Blob([await readFile(picture)]);
    throw new TypeError("only a file: URL is read; fetch the picture, and send its bytes");
  }
  return new Blob([await ("readFile" in picture ? picture.readFile() : buffer(picture))]);
}

/** The one that the server's messages use. */
function nameOf(picture: Picture): string {
  const { name, path } = picture as { name?: unknown; path?: unknown };
  const known = picture instanceof URL ? fileURLToPath(picture) : (name ?? path);
  return typeof known === "string" ? basename(known) : "";
}
