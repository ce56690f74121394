// Makes the request that asks the last of some turns.

import { asPart } from "./files.js";

const MAX_TOKENS = 1024; // a small model can repeat itself until its context is full

export function asRequest(turns) {
  const { model, seed } = turns.at(-1);
  const messages = arrange(turns).map(({ role, text, items }) => ({
    role,
    content: text ?? items.map((item) => item.part),
  }));
  return {
    model,
    messages,
    seed,
    max_tokens: MAX_TOKENS,
    stream: true,
    // A stopped answer never gets to the last chunk, so each chunk must bring the usage.
    stream_options: { include_usage: true, continuous_usage_stats: true },
  };
}

// Finds the file that an error's param names, as in "messages[0].content[1].image_url".
export function fileAt(param, turns) {
  const match = param?.match(/^messages\[(\d+)\]\.content\[(\d+)\]/);
  if (!match) return undefined;
  const [, messageIndex, partIndex] = match;
  return arrange(turns)[messageIndex]?.items?.[partIndex]?.file;
}

// A question that got no answer joins the next one. An empty answer would teach the model to
// give more of them, and many templates refuse two user messages in a row.
function arrange(turns) {
  const messages = [];
  let items = [];
  for (const turn of turns) {
    for (const file of turn.files) items.push({ file, part: asPart(file, turn.detail) });
    items.push({ part: { type: "text", text: turn.question } });
    const answer = turn.answer.trim();
    if (answer && turn !== turns.at(-1)) {
      messages.push({ role: "user", items }, { role: "assistant", text: answer });
      items = [];
    }
  }
  messages.push({ role: "user", items });
  return messages;
}
