// A chat is a list of turns, each plain data. This makes requests from it, and keeps it in the browser.

import { key } from "./server.js";

const MAX_TOKENS = 1024; // a small model can repeat itself until its context is full

export function asPart({ kind, url }, detail) {
  return { type: kind, [kind]: kind === "file" ? { file_data: url, detail } : { url, detail } };
}

// Asks the last turn's question.
export function asRequest(turns) {
  const messages = turns.flatMap(({ files, detail, question, answer }) => [
    { role: "user", content: [...files.map((file) => asPart(file, detail)), { type: "text", text: question }] },
    { role: "assistant", content: answer.trim() },
  ]);
  const stream = { stream: true, stream_options: { include_usage: true } };
  return { model: turns.at(-1).model, messages: messages.slice(0, -1), max_tokens: MAX_TOKENS, ...stream };
}

// Puts a file's name in place of its part's, as in "messages[0].content[1].image_url".
export function naming(error, turns) {
  const [, message, part] = error.param?.match(/^messages\[(\d+)\]\.content\[(\d+)\]/) ?? [];
  const file = turns[message / 2]?.files[part];
  return file ? error.message.replace(error.param, () => file.name) : error.message;
}

// The command reads each file from the folder that it is run in.
export function asCurl(turns) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const gap = `@${Math.random()}@`;
  const emptied = turns.map((turn) => ({ ...turn, files: turn.files.map((file) => ({ ...file, url: `data:;base64,${gap}` })) }));
  const readers = turns.flatMap(({ files }) => files.map(({ name }) => `\n  base64 < ${quoted(name)} | tr -d '\\n'`));
  const texts = JSON.stringify(asRequest(emptied)).split(gap);
  const body = texts.map((text, i) => `\n  printf %s ${quoted(text)}${readers[i] ?? ""}`).join("");
  const url = quoted(new URL("v1/chat/completions", location.href).href);
  const bearer = key.get() ? ' -H "Authorization: Bearer $FOVEAL_API_KEY"' : "";
  return `{${body}\n} | curl -N ${url} -H 'Content-Type: application/json'${bearer} --data-binary @-`;
}

// IndexedDB, as photos would not fit in localStorage.
function inStore(mode, use) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("foveal");
    opening.onerror = () => reject(opening.error);
    opening.onupgradeneeded = () => opening.result.createObjectStore("chat");
    opening.onsuccess = () => {
      const work = opening.result.transaction("chat", mode);
      const request = use(work.objectStore("chat"));
      work.oncomplete = () => resolve(request.result);
      work.onabort = () => reject(work.error);
      opening.result.close();
    };
  });
}

export const save = (turns) => inStore("readwrite", (store) => store.put(turns, "turns"));
export const load = async () => (await inStore("readonly", (store) => store.get("turns"))) ?? [];
