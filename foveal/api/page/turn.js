// Shows one turn.

import { describeTurn } from "./cost.js";
import { asCurl } from "./curl.js";
import { $, copyOf, copyText, setText, showFile } from "./dom.js";
import { MarkdownView } from "./markdown.js";

export class TurnView {
  element = copyOf("#turn");
  #answer = new MarkdownView(this.#find(".answer"));

  // It shows the last of the turns. The others are the chat before it.
  constructor(turns) {
    this.turns = turns;
    this.turn = turns.at(-1);
    setText(this.#find(".question"), this.turn.question);
    this.#find(".pictures").append(...this.turn.files.map(() => copyOf("#picture")));
    this.#find(".copy").onclick = ({ target }) => copyText(target, this.turn.answer.trim());
    this.#find(".curl button").onclick = ({ target }) => copyText(target, asCurl(turns));
    // The command may hold whole files, so it is written only for a reader who opens it.
    this.#find(".curl").ontoggle = ({ target }) => {
      setText(this.#find(".curl pre"), target.open ? asCurl(turns) : "");
    };
    this.show();
  }

  show() {
    const { turn } = this;
    this.element.classList.toggle("running", turn.status === "running");
    this.element.classList.toggle("failed", turn.status === "failed");
    this.element.classList.toggle("interrupted", turn.status === "interrupted");
    for (const [index, figure] of this.element.querySelectorAll("figure").entries()) {
      showFile(figure, turn.files[index], turn.files[index].cost);
    }
    this.#showFolded(".thinking", turn.thinking);
    this.#answer.show(turn.answer.trim());
    this.#find(".copy").hidden = !turn.answer;
    setText(this.#find(".cost"), describeTurn(turn));
    this.#showFolded(".prompt", turn.prompt);
  }

  // Shows the turn in its final form. A screen reader waits for this.
  async settle() {
    this.show();
    await this.#answer.settle();
    this.element.ariaBusy = "false";
  }

  #showFolded(selector, text) {
    this.#find(selector).hidden = !text;
    setText(this.#find(`${selector} pre`), text);
  }

  #find(selector) {
    return $(selector, this.element);
  }
}
