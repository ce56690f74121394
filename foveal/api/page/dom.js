// Small helpers for the document. Text is inserted as text; only markdown.js inserts markup.

const COPIED_MS = 1500;

export function $(selector, within = document) {
  return within.querySelector(selector);
}

export function copyOf(template) {
  return $(template).content.firstElementChild.cloneNode(true);
}

// Leaves unchanged text alone, so that a selection in it survives.
export function setText(element, text = "") {
  if (element.textContent !== text) element.textContent = text;
}

export function showProblem(text) {
  setText($("#problem"), text);
}

export function showFile(element, file, note) {
  const image = $("img", element);
  image.hidden = !file.preview;
  if (file.preview && image.src !== file.preview) image.src = file.preview;
  setText($(".name", element), file.name);
  setText($(".note", element), note);
}

// The first click changes what lies under the pointer: Ask becomes Stop, and a removed file's
// button gives way to the next file's. The second click must not press that, nor focus it.
export function ignoreDoubleClicksOnButtons() {
  function ignore(event) {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  }
  document.addEventListener("mousedown", ignore, { capture: true });
  document.addEventListener("click", ignore, { capture: true });
}

export async function copyText(button, text) {
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    isCopied = copyByCommand(text);
  }
  button.textContent = isCopied ? "Copied" : "Not copied";
  setTimeout(() => setText(button, "Copy"), COPIED_MS);
}

// Over plain HTTP, only this older way works.
function copyByCommand(text) {
  function fill(event) {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  }
  document.addEventListener("copy", fill);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return isCopied;
}
