// Writes a turn's request as a shell command.

import { newId } from "./ids.js";
import { asRequest } from "./request.js";
import { recall } from "./tab.js";

// The command reads a file from the folder that it is run in. It holds a pasted one itself.
// The body is piped from printf, which is built into the shell and so takes text of any length.
export function asCurl(turns) {
  const gap = newId();
  const namesToRead = [];
  function withGap(file) {
    if (!file.isOnDisk) return file;
    namesToRead.push(file.name);
    return { ...file, url: `data:;base64,${gap}` };
  }
  const gapped = turns.map((turn) => ({ ...turn, files: turn.files.map(withGap) }));
  const [firstText, ...laterTexts] = JSON.stringify(asRequest(gapped)).split(gap);

  const lines = ["{", `  printf %s ${quoted(firstText)}`];
  for (const [index, text] of laterTexts.entries()) {
    lines.push(`  base64 < ${quoted(namesToRead[index])} | tr -d '\\n'`);
    lines.push(`  printf %s ${quoted(text)}`);
  }
  lines.push(`} | ${curlCall()}`);
  return lines.join("\n");
}

function curlCall() {
  const url = new URL("v1/chat/completions", location.href);
  const words = ["curl -N", quoted(url.href), "-H 'Content-Type: application/json'"];
  if (recall("key")) words.push('-H "Authorization: Bearer $FOVEAL_API_KEY"');
  words.push("--data-binary @-");
  return words.join(" ");
}

function quoted(text) {
  return `'${text.replaceAll("'", "'\\''")}'`;
}
