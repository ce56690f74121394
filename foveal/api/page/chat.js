// A chat: its turns, and the draft of its next question. It saves itself in the browser.

import { newId } from "./ids.js";
import * as store from "./store.js";

const SAVE_DELAY_MS = 1000;

// Its `onsave` is called after each attempt to save, which may have changed `id` or `saveError`.
export class Chat {
  id = newId();
  turns = [];
  draft = { text: "", files: [] };
  updated = Date.now();
  saveError; // why the last attempt to save failed, if it did
  onsave = () => {};

  // A stored record may be replaced if this object wrote it, or if it is the one that was loaded.
  #writer = newId();
  #loadedAt;

  #hasChanges = false;
  #saving; // the loop that is writing the changes, if any
  #timer;
  #storedFileIds = new Set();

  // `urls` maps the files' ids to their content.
  static fromRecord(record, urls) {
    const chat = new Chat();
    chat.id = record.id;
    chat.turns = record.turns;
    chat.draft = record.draft;
    chat.updated = record.updated;
    chat.#loadedAt = record.updated;
    chat.#storedFileIds = new Set(urls.keys());
    for (const file of chat.files) file.url = urls.get(file.id);
    for (const turn of chat.turns) {
      if (turn.status === "running") turn.status = "stopped";
    }
    return chat;
  }

  // Continues from `toBackup`, with the same right to replace the stored record.
  static fromBackup({ record, loadedAt }, urls) {
    const chat = Chat.fromRecord(record, urls);
    chat.#writer = record.writer;
    chat.#loadedAt = loadedAt;
    return chat;
  }

  get files() {
    return [...this.turns, this.draft].flatMap((holder) => holder.files);
  }

  get isEmpty() {
    return !this.turns.length && !this.draft.text && !this.draft.files.length;
  }

  get isSaved() {
    return !this.#hasChanges && !this.#saving && !this.saveError;
  }

  // Whether closing the page would lose more than a backup can hold.
  get isAtRisk() {
    if (this.isEmpty) return false;
    return Boolean(this.saveError) || this.files.some(({ id }) => !this.#storedFileIds.has(id));
  }

  // Removes the files whose content the browser did not keep, and returns their names.
  dropLostFiles() {
    const names = this.files.filter((file) => !file.url).map((file) => file.name);
    for (const holder of [...this.turns, this.draft]) {
      holder.files = holder.files.filter((file) => file.url);
    }
    return [...new Set(names)];
  }

  // The chat without its files' content.
  toRecord() {
    const withoutUrls = (holder) => ({
      ...holder,
      files: holder.files.map(({ url, ...facts }) => facts),
    });
    return {
      id: this.id,
      writer: this.#writer,
      updated: this.updated,
      turns: this.turns.map(withoutUrls),
      draft: withoutUrls(this.draft),
    };
  }

  toBackup() {
    return { record: this.toRecord(), loadedAt: this.#loadedAt, isSaved: this.isSaved };
  }

  // Whether another tab has gone on with this chat since this one saved it.
  isOutdatedBy(record) {
    if (!record || !this.isSaved) return false;
    return !this.#mayReplace(record);
  }

  // Another tab keeps the turns that it found, but may have typed over the draft.
  hasDraftMissingFrom(record) {
    const { text, files } = this.draft;
    const storedIds = record.draft.files.map((file) => file.id);
    if (!record.draft.text.includes(text)) return true;
    return files.some((file) => !storedIds.includes(file.id));
  }

  #mayReplace({ writer, updated }) {
    return writer === this.#writer || updated === this.#loadedAt;
  }

  // Resolves when the changes are written, or have failed to be.
  save() {
    clearTimeout(this.#timer);
    this.#timer = undefined;
    this.#hasChanges = true;
    this.updated = Date.now();
    this.#saving ??= this.#writeChanges();
    return this.#saving;
  }

  // For changes that come many times a second.
  saveSoon() {
    this.#hasChanges = true;
    this.#timer ??= setTimeout(() => this.save(), SAVE_DELAY_MS);
  }

  // Writes at once what `saveSoon` has put off.
  async flush() {
    if (this.#timer) this.save();
    await this.#saving;
  }

  // What is saved after this is an empty chat, which is not stored.
  clear() {
    this.turns = [];
    this.draft = { text: "", files: [] };
    return this.save();
  }

  async #writeChanges() {
    do {
      this.#hasChanges = false;
      try {
        await this.#write();
        this.saveError = undefined;
      } catch (error) {
        this.saveError = error ?? new Error("The browser gave up.");
      }
    } while (this.#hasChanges && !this.#timer);
    this.#saving = undefined;
    this.onsave();
  }

  // The text goes first and apart, so that a file that does not fit costs no words.
  async #write() {
    const mayReplace = (record) => this.#mayReplace(record);
    while (!(await store.writeRecord(this.toRecord(), mayReplace))) {
      // Another tab has gone on with this chat. Each keeps its own version.
      this.id = newId();
    }
    if (this.isEmpty) await store.erase(this.id);
    const readFiles = this.files.filter((file) => file.url);
    await store.writeFiles(this.id, readFiles);
    this.#storedFileIds = new Set(readFiles.map((file) => file.id));
  }
}
