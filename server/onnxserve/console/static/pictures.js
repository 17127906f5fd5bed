// Draws a picture upright, as the server sees it, and the boxes that were found in it.

import { element } from "./dom.js";
import { count } from "./format.js";
import { bars, painter } from "./scores.js";

const MAX_DRAWN_SIDE = 1400;
const MAX_HEIGHT_PX = 440;
const MAX_BARS = 20;
const ORIENTATION_TAG = 0x112;
// For EXIF's orientations 2 to 8, where a step to the right and a step down each lead.
const TURNS = [[-1, 0, 0, 1], [-1, 0, 0, -1], [1, 0, 0, -1], [0, 1, 1, 0], [0, 1, -1, 0], [0, -1, -1, 0], [0, -1, 1, 0]];

/** Its upright size and a small copy, or null if the browser cannot read it, as with most TIFFs. */
export async function decoded(file) {
  try {
    const { blob, orientation } = await withoutWebpOrientation(file);
    const bitmap = await createImageBitmap(blob);
    const turn = TURNS[orientation - 2] ?? [1, 0, 0, 1];
    const [width, height] = turn[0] ? [bitmap.width, bitmap.height] : [bitmap.height, bitmap.width];
    const scale = Math.min(1, MAX_DRAWN_SIDE / Math.max(width, height));
    const copy = element("canvas", { width: Math.ceil(width * scale), height: Math.ceil(height * scale) });
    const pen = copy.getContext("2d");
    pen.imageSmoothingQuality = "high";
    pen.setTransform(...turn.map((step) => step * scale), copy.width / 2, copy.height / 2);
    pen.drawImage(bitmap, -bitmap.width / 2, -bitmap.height / 2);
    bitmap.close();
    return { width, height, copy };
  } catch {
    return null;
  }
}

/** Browsers differ on whether EXIF turns a WebP, so its orientation is taken out and applied here. */
async function withoutWebpOrientation(file) {
  if ((await file.slice(8, 16).text()) !== "WEBPVP8X") return { blob: file };
  const view = new DataView(await file.arrayBuffer());
  const word = (at) => String.fromCharCode(...new Uint8Array(view.buffer, at, 4));
  for (let at = 12; at + 8 < view.byteLength; at += 8 + 2 * Math.ceil(view.getUint32(at + 4, true) / 2)) {
    if (word(at) !== "EXIF") continue;
    const start = at + (word(at + 8) === "Exif" ? 14 : 8);
    const isLittle = word(start).startsWith("II");
    const table = start + view.getUint32(start + 4, isLittle);
    for (let left = view.getUint16(table, isLittle), entry = table + 2; left--; entry += 12) {
      if (view.getUint16(entry, isLittle) !== ORIENTATION_TAG) continue;
      const orientation = view.getUint16(entry + 8, isLittle);
      view.setUint16(entry + 8, 1, isLittle);
      return { blob: new Blob([view]), orientation };
    }
  }
  return { blob: file };
}

export function canvasOf({ copy }) {
  const canvas = element("canvas", { width: copy.width, height: copy.height, role: "img", "aria-label": "The picture" });
  canvas.getContext("2d").drawImage(copy, 0, 0);
  return canvas;
}

export function boxedPicture(picture, objects) {
  const paint = painter();
  const scores = objects.map(({ label, score }) => [label, score, label]);
  const list = bars(count(objects.length, "object"), scores, MAX_BARS, paint);
  if (!picture) {
    return [element("p", { class: "quiet" }, "This browser cannot show the picture. The reply has the boxes."), list];
  }
  // The best come last, and so lie on top.
  const boxes = objects.toSorted((a, b) => a.score - b.score).map((each) => paint(box(each, picture), each.label));
  const frame = element("div", { class: "boxed" }, canvasOf(picture), boxes);
  frame.style.maxWidth = `${(MAX_HEIGHT_PX * picture.width) / picture.height}px`;
  return [frame, list];
}

function box({ label, score, box: { xmin, ymin, xmax, ymax } }, { width, height }) {
  const node = element("div", { class: "box" }, element("span", {}, `${label} ${score.toFixed(2)}`));
  const shares = [ymin / height, 1 - xmax / width, 1 - ymax / height, xmin / width];
  node.style.inset = shares.map((share) => `${100 * Math.max(0, share)}%`).join(" ");
  node.classList.toggle("right", xmin > width * 0.75);
  return node;
}
