// Shows one chat, and carries out what the user does in it.

import { AnswerStream, explain, hasOutput, newTurn } from "./answer.js";
import { $, setText, showProblem } from "./dom.js";
import { startReading, whenRead } from "./files.js";
import { choices } from "./models.js";
import { showPending } from "./pending.js";
import { fileAt } from "./request.js";
import { followEnd } from "./scroll.js";
import { TurnView } from "./turn.js";
import { describeError } from "./wording.js";

const REFUSAL_STATUSES = [400, 413]; // asking the same again would not help

// Such a turn is sent along with the next question, and the server may never have accepted it.
function isUnanswered(turn) {
  return turn?.status === "stopped" && !hasOutput(turn);
}

export class Conversation {
  #views = [];
  #stream; // of the answer that is on its way, if any
  #isOpen = true; // until another chat takes its place on the page

  constructor(chat) {
    this.chat = chat;
    $("#turns").replaceChildren();
    for (const index of chat.turns.keys()) this.#addView(chat.turns.slice(0, index + 1));
    this.#showDraft();
    this.#showButton();
    followEnd();
  }

  get isAnswering() {
    return Boolean(this.#stream);
  }

  close() {
    this.stop();
    this.#isOpen = false;
  }

  // Fetches what the turns lack, as after a reload in the middle of an answer.
  // That is not saved, since another tab may be at work in this chat.
  completeTurns() {
    for (const view of this.#views) {
      if (view.turn.status !== "running") this.#complete(view);
    }
  }

  setDraftText(text) {
    this.chat.draft.text = text;
    this.chat.saveSoon();
  }

  addFiles(blobs, { isOnDisk }) {
    const { chat } = this;
    for (const blob of blobs) {
      const takenNames = chat.files.map((file) => file.name);
      const file = startReading(blob, { isOnDisk, takenNames });
      chat.draft.files.push(file);
      const save = () => chat.save();
      whenRead(file).then(save, save);
    }
    this.#changeDraft();
  }

  #removeFile(removed) {
    const { draft } = this.chat;
    draft.files = draft.files.filter((file) => file !== removed);
    this.#changeDraft();
    $("#question").focus();
  }

  async ask() {
    const { chat } = this;
    const { files, text } = chat.draft;
    if (this.isAnswering || !(text.trim() || files.length)) return;
    const question = text.trim() || $("#question").placeholder;

    this.#dropFailedTurn();
    chat.turns.push(newTurn({ question, files, ...choices() }));
    chat.draft = { text: "", files: [] };
    this.#changeDraft();
    const view = this.#addView([...chat.turns]);
    showProblem("");
    followEnd();

    this.#stream = new AnswerStream(view.turns, () => {
      view.show();
      chat.saveSoon();
    });
    this.#showButton();
    await this.#stream.ended;
    this.#stream = undefined;
    chat.save();
    if (!this.#isOpen) return;

    this.#showButton();
    if (view.turn.status === "failed") this.#giveBack(text);
    await this.#complete(view);
    if (this.#isOpen) chat.save();
  }

  stop() {
    this.#stream?.stop();
  }

  // A failed question returns to the box, ahead of whatever has been put there since.
  // So do the unanswered ones that were sent along with it, as the fault may be theirs.
  #giveBack(text) {
    const { turns } = this.chat;
    this.#prependToDraft(text, turns.at(-1).files);
    while (isUnanswered(turns.at(-2))) {
      const [turn] = turns.splice(-2, 1);
      const [view] = this.#views.splice(-2, 1);
      view.element.remove();
      this.#prependToDraft(turn.question, turn.files);
    }
    this.#changeDraft();
  }

  #prependToDraft(text, files) {
    const { draft } = this.chat;
    draft.text = [text, draft.text].filter(Boolean).join("\n");
    draft.files = [...files, ...draft.files];
  }

  // A failed turn stays in view until the next question, and is never sent to the model.
  #dropFailedTurn() {
    if (this.chat.turns.at(-1)?.status !== "failed") return;
    this.chat.turns.pop();
    this.#views.pop().element.remove();
  }

  async #complete(view) {
    const { turn, turns } = view;
    if (turn.status !== "failed" && !turn.prompt) {
      try {
        await explain(turns);
      } catch (error) {
        if (this.#isOpen) this.#showPromptError(view, error);
      }
    }
    await view.settle();
  }

  #showPromptError({ turn, turns }, error) {
    const isGivenBack = turn.status === "failed" || !this.chat.turns.includes(turn);
    if (isGivenBack) return;
    const reason = describeError(error, fileAt(error.param, turns));
    const isLast = turn === this.chat.turns.at(-1);
    if (isLast && isUnanswered(turn) && REFUSAL_STATUSES.includes(error.status)) {
      // Stop came before the refusal. Left in the chat, the turn would fail the next question too.
      turn.status = "failed";
      turn.error = reason;
      this.#giveBack(turn.question);
    } else {
      showProblem(`The prompt cannot be shown. ${reason}`);
    }
  }

  #addView(turns) {
    const view = new TurnView(turns);
    this.#views.push(view);
    $("#turns").append(view.element);
    return view;
  }

  #changeDraft() {
    this.#showDraft();
    this.chat.save();
  }

  #showDraft() {
    const { text, files } = this.chat.draft;
    // Setting the same text would still interrupt an input method.
    if ($("#question").value !== text) $("#question").value = text;
    showPending(files, (file) => this.#removeFile(file));
  }

  #showButton() {
    setText($("#send"), this.isAnswering ? "Stop" : "Ask");
  }
}
