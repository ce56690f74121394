// Shows a growing text as Markdown. The server renders it, and lets no tag or address through.

import { setText } from "./dom.js";
import { fetchJson } from "./server.js";

const PAUSE_MS = 150; // between the requests for one answer

export class MarkdownView {
  #element;
  #text = "";
  #renderedText = ""; // what the element's markup was made from; empty while it holds plain text
  #isRefused = false;
  #rendering; // the loop that is catching up with the text, if any

  constructor(element) {
    this.#element = element;
  }

  // The text is shown plain until its first rendering comes, and wherever that fails.
  show(text) {
    this.#text = text;
    if (!this.#renderedText) this.#showPlain();
    if (this.#isRefused || text === this.#renderedText) return;
    this.#rendering ??= this.#catchUp();
  }

  // Resolves when the whole text is shown. It tries once more after a failure.
  async settle() {
    this.#isRefused = false;
    this.show(this.#text);
    await this.#rendering;
  }

  async #catchUp() {
    try {
      await this.#render();
      while (this.#renderedText !== this.#text) {
        await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
        await this.#render();
      }
    } catch {
      this.#isRefused = true;
      this.#renderedText = "";
      this.#showPlain();
    }
    this.#rendering = undefined;
  }

  async #render() {
    const text = this.#text;
    const { html } = await fetchJson("markdown", { text });
    this.#element.innerHTML = html;
    this.#element.classList.remove("plain");
    this.#renderedText = text;
  }

  #showPlain() {
    this.#element.classList.add("plain");
    setText(this.#element, this.#text);
  }
}
