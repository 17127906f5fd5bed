// Buttons that take text out of the page, whole.

import { element } from "./dom.js";

const NOTICE_MS = 4000;

/** The button, after the place where it says how it went. */
export function copyButton(label, currentText) {
  const notice = element("span", { class: "quiet", role: "status" });
  const button = element("button", { type: "button" }, label);
  let timer;
  button.onclick = async () => {
    notice.textContent = "";
    const text = await currentText();
    if (!text) return;
    notice.textContent = (await copy(text)) ? "Copied" : "The browser refused to copy";
    clearTimeout(timer);
    timer = setTimeout(() => (notice.textContent = ""), NOTICE_MS);
  };
  return [notice, button];
}

export function downloadButton(fileName, json) {
  const button = element("button", { type: "button" }, "Download");
  button.onclick = () => {
    const href = URL.createObjectURL(new Blob([json], { type: "application/json" }));
    element("a", { href, download: fileName }).click();
    URL.revokeObjectURL(href);
  };
  return button;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP, only pages from localhost get the clipboard API.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const isDone = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    return isDone;
  }
}
