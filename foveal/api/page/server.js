// Talks to the server. wording.js turns its failures into what the page says.

import { recall } from "./tab.js";

export class ServerError extends Error {
  constructor({ message, code, param }, status) {
    super(message);
    this.code = code;
    this.param = param;
    this.status = status;
  }
}

// A path is relative, so that the page works under --root-path. Without a body, this is a GET.
async function call(path, body, signal) {
  const key = recall("key");
  const options = {
    method: body ? "POST" : "GET",
    headers: makeHeaders(key),
    body: JSON.stringify(body),
    signal,
  };
  let response;
  try {
    response = await fetch(path, options);
  } catch {
    throw new ServerError({ message: "The server cannot be reached. Try again once it is running." });
  }
  if (response.ok) return response;
  if (response.status === 401) {
    // The user may have entered the right key while this request was on its way.
    if (key !== recall("key")) return call(path, body, signal);
    dispatchEvent(new Event("locked"));
  }
  throw new ServerError(await readError(response), response.status);
}

function makeHeaders(key) {
  const headers = {
    "Content-Type": "application/json",
    // By this the server knows its own page, even behind a proxy that replaces Host.
    "X-Foveal-Page": "1",
  };
  // No header can hold a control character, so such a key is as wrong as none.
  if (key && !/\p{Cc}/u.test(key)) headers.Authorization = `Bearer ${asHeaderBytes(key)}`;
  return headers;
}

// fetch takes one byte for each character of a header. The server compares keys in UTF-8.
function asHeaderBytes(text) {
  return Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join("");
}

// A proxy's refusal is not in the server's format.
async function readError(response) {
  const body = await response.json().catch(() => null);
  if (body?.error?.message) return body.error;
  return { message: `The server is not answering (error ${response.status}). Try again shortly.` };
}

export async function fetchJson(path, body, signal) {
  const response = await call(path, body, signal);
  return response.json();
}

export async function* fetchEvents(path, body, signal) {
  const response = await call(path, body, signal);
  for await (const line of readLines(response)) {
    if (!line.startsWith("data: ")) continue;
    const data = line.slice("data: ".length);
    if (data === "[DONE]") return;
    const event = JSON.parse(data);
    if (event.error) throw new ServerError(event.error);
    yield event;
  }
  throw new ServerError({ message: "The connection was lost before the answer ended." });
}

// A broken connection ends the lines, as a closed one does.
async function* readLines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
