// A chat's file is plain data:
//
//   id, name
//   isOnDisk    whether a shell could find it by that name
//   url, kind   its content as a data URL, and its type of message part, once it has been read
//   preview, numImages, cost    what the server has said of it

import { newId } from "./ids.js";
import { fetchJson } from "./server.js";

const VIDEO_NAME = /\.(mp4|m4v|mov|3gp|mkv|webm|avi|m2?ts|mpe?g|flv|wmv|ogv)$/i;
const DOCUMENT_START = /^[^,]*,(JVBER|SUk[qr]|TU0A)/; // a PDF's or a TIFF's, in base64

const readings = new WeakMap();

// Returns the file at once, so that a question can take it along before it has been read.
export function startReading(blob, { isOnDisk, takenNames }) {
  const name = unusedName(blob.name, takenNames);
  const file = { id: newId(), name, isOnDisk: isOnDisk && name === blob.name };
  const reading = readAsDataUrl(blob).then((url) => {
    if (!url) throw new Error(`${name} cannot be read. Remove it, and add it again.`);
    file.url = url;
    file.kind = kindOf(blob, url);
  });
  readings.set(file, reading);
  return file;
}

export async function whenRead(file) {
  await readings.get(file);
}

// Every pasted picture is called image.png, and two folders may hold the same name.
export function unusedName(name, takenNames) {
  const [, stem, extension] = name.match(/^(.*?)(\.[^.]*)?$/s);
  let candidate = name;
  for (let number = 2; takenNames.includes(candidate); number++) {
    candidate = `${stem} (${number})${extension ?? ""}`;
  }
  return candidate;
}

// Gives nothing for a folder, or for a file that is gone or too large for a string.
function readAsDataUrl(blob) {
  return new Promise((resolve) => {
    const reader = new FileReader();
    reader.onloadend = () => resolve(reader.result);
    reader.readAsDataURL(blob);
  });
}

function kindOf(blob, url) {
  if (blob.type.startsWith("video/") || VIDEO_NAME.test(blob.name)) return "video_url";
  if (blob.type.endsWith("/pdf") || DOCUMENT_START.test(url)) return "file";
  return "image_url";
}

export function asPart({ kind, url }, detail) {
  if (kind === "file") return { type: kind, file: { file_data: url, detail } };
  return { type: kind, [kind]: { url, detail } };
}

// Has the server preview a file, and returns its pictures, pages or frames with their tokens.
export async function countTokens(file, { model, detail }, signal) {
  await whenRead(file);
  const request = {
    model,
    messages: [{ role: "user", content: [asPart(file, detail)] }],
    return_preview: true,
  };
  const { images, preview } = await fetchJson("tokenize", request, signal);
  file.preview = preview;
  file.numImages = images.length;
  return images;
}
