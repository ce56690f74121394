// Whatever comes from the server, the model or a file is inserted as text, never as markup.

export const $ = (selector, within = document) => within.querySelector(selector);
export const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);

export function showFile(figure, { name, preview }, note = "") {
  $("img", figure).hidden = !preview;
  if (preview) $("img", figure).src = preview;
  $(".name", figure).textContent = name;
  $(".note", figure).textContent = note;
}

// Follows what a change adds, unless the reader has scrolled up.
export function keepingInView(change) {
  const root = document.documentElement;
  const wasAtEnd = root.scrollHeight - root.scrollTop - root.clientHeight < 4;
  change();
  if (wasAtEnd) scrollTo(0, root.scrollHeight);
}

export async function copyText(button, text) {
  if (navigator.clipboard) await navigator.clipboard.writeText(text);
  else {
    // Over plain HTTP, only this older way works.
    const fill = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
    document.addEventListener("copy", fill, { once: true });
    document.execCommand("copy");
  }
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
