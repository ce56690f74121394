// The files that wait for the next question. The server counts and previews each one as it is added.

import { asPart, naming } from "./chat.js";
import { $, copyOf, showFile } from "./dom.js";
import { call } from "./server.js";

const VIDEO_NAME = /\.(mp4|m4v|mov|3gp|mkv|webm|avi|m2?ts|mpe?g|flv|wmv|ogv)$/i;
const DOCUMENT_START = /^[^,]*,(JVBER|SUk[qr]|TU0A)/; // a PDF's or a TIFF's, in base64
const items = new Map(); // for each file: its element, its count in progress, and what stops that

function kindOf({ name, type }, url) {
  if (type.startsWith("video/") || VIDEO_NAME.test(name)) return "video_url";
  return type.endsWith("/pdf") || DOCUMENT_START.test(url) ? "file" : "image_url";
}

export function describeCost(file, images) {
  const unit = { video_url: "parts", file: "pages" }[file.kind];
  const tokens = images.reduce((total, image) => total + image.tokens, 0);
  return `${images.length > 1 ? `${images.length} ${unit}, ` : ""}${tokens} tokens`;
}

export async function count(file, { model, detail }, signal) {
  const messages = [{ role: "user", content: [asPart(file, detail)] }];
  const { images, preview } = await (await call("tokenize", { model, messages, return_preview: true }, signal)).json();
  Object.assign(file, { preview, numImages: images.length });
  return images;
}

async function showCount(item, file) {
  item.stopper?.abort();
  const { signal } = (item.stopper = new AbortController());
  showFile(item.element, file, "Counting");
  item.element.classList.remove("failed");
  try {
    const choices = { model: $("#model").value, detail: $("#detail").value };
    showFile(item.element, file, describeCost(file, await count(file, choices, signal)));
  } catch (error) {
    if (signal.aborted) return;
    showFile(item.element, file, naming(error, [{ files: [file] }]));
    item.element.classList.add("failed");
  }
}

function remove(file) {
  items.get(file).stopper.abort();
  items.get(file).element.remove();
  items.delete(file);
}

export function add(file) {
  const item = { element: copyOf("#attachment") };
  $("button", item.element).ariaLabel = `Remove ${file.name}`;
  $("button", item.element).onclick = () => (remove(file), $("#question").focus());
  items.set(file, item);
  $("#pending").append(item.element);
  showCount(item, file);
}

export async function addFromDisk(list) {
  for (const file of [...list]) {
    const reader = new FileReader();
    await new Promise((resolve) => {
      reader.onloadend = resolve;
      reader.readAsDataURL(file);
    });
    if (reader.error) $("#problem").textContent = `${file.name} cannot be read.`;
    else add({ name: file.name, url: reader.result, kind: kindOf(file, reader.result) });
  }
  $("#question").focus();
}

export const recount = () => items.forEach(showCount);

export function takeAll() {
  const files = [...items.keys()];
  files.forEach(remove);
  return files;
}
