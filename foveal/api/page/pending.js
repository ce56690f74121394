// Shows the files that wait for the next question. The server counts and previews each one.

import { describeFile } from "./cost.js";
import { $, copyOf, showFile } from "./dom.js";
import { countTokens, whenRead } from "./files.js";
import { choices } from "./models.js";
import { describeError } from "./wording.js";

const DEFAULT_QUESTIONS = {
  image_url: "Describe this image.",
  video_url: "Describe this video.",
  file: "Describe this document.",
};

const items = new Map(); // for each file, its element and what aborts its count

// A long list scrolls, and would hide a new file or an error. Sizes tell of both, and of previews.
const observer = new ResizeObserver(() => {
  const element = $("#pending .failed") ?? $("#pending li:last-child");
  element?.scrollIntoView({ block: "nearest" });
});

// Makes the list show these files. Those that it already has keep their counts.
export function showPending(files, onRemove) {
  for (const [file, item] of items) {
    if (files.includes(file)) continue;
    item.aborter.abort();
    observer.unobserve(item.element);
    item.element.remove();
    items.delete(file);
  }
  for (const file of files) {
    if (!items.has(file)) add(file, onRemove);
  }
  $("#pending").append(...files.map((file) => items.get(file).element));
  suggestQuestion();
}

export function recountPending() {
  items.forEach(showCount);
}

function add(file, onRemove) {
  const item = { element: copyOf("#attachment") };
  const button = $("button", item.element);
  button.ariaLabel = `Remove ${file.name}`;
  button.onclick = () => onRemove(file);
  items.set(file, item);
  observer.observe(item.element);
  showCount(item, file);
}

async function showCount(item, file) {
  item.aborter?.abort();
  item.aborter = new AbortController();
  const { signal } = item.aborter;
  item.element.classList.remove("failed");
  showFile(item.element, file, "Reading");
  try {
    await whenRead(file);
    suggestQuestion();
    showFile(item.element, file, "Counting");
    const images = await countTokens(file, choices(), signal);
    showFile(item.element, file, describeFile(file, images));
  } catch (error) {
    if (signal.aborted) return;
    showFile(item.element, file, describeError(error, error.param ? file : undefined));
    item.element.classList.add("failed");
  }
}

// The placeholder is what is asked about files that come with no question.
function suggestQuestion() {
  const [first] = items.keys();
  $("#question").placeholder = DEFAULT_QUESTIONS[first?.kind ?? "image_url"];
}
