// Fills a turn in from the server. A turn is plain data:
//
//   question, files, model, detail, seed    what was asked
//   answer, thinking                        what the model has written
//   status, error                           running, done, stopped, or else interrupted or failed, and why
//   seconds, firstTokenSeconds, usage, isCut, prompt, numPromptTokens    what it cost

import { priceFiles } from "./cost.js";
import { countTokens, whenRead } from "./files.js";
import { asRequest, fileAt } from "./request.js";
import { fetchEvents, fetchJson } from "./server.js";
import { describeError } from "./wording.js";

const TICK_MS = 250;

export function newTurn({ question, files, model, detail }) {
  return {
    question,
    files,
    model,
    detail,
    seed: Math.floor(Math.random() * 2 ** 31), // so that "As curl" samples the same answer
    answer: "",
    thinking: "",
    status: "running",
    seconds: 0,
  };
}

export function hasOutput(turn) {
  return Boolean(turn.answer.trim() || turn.thinking.trim());
}

// Streams the answer to the last of some turns. `ended` resolves when its status is final.
export class AnswerStream {
  #turns;
  #turn;
  #onChange;
  #aborter = new AbortController();
  #started = performance.now();
  #clock = setInterval(() => this.#update(), TICK_MS);
  #resolve;
  ended = new Promise((resolve) => {
    this.#resolve = resolve;
  });

  constructor(turns, onChange) {
    this.#turns = turns;
    this.#turn = turns.at(-1);
    this.#onChange = onChange;
    this.#read().then(
      () => this.#end("done"),
      (error) => this.#fail(error),
    );
  }

  // The turn is final when this returns, as a page that is closing cannot wait.
  stop() {
    this.#end("stopped");
  }

  async #read() {
    const { signal } = this.#aborter;
    await whenAllRead(this.#turns);
    for await (const event of fetchEvents("v1/chat/completions", asRequest(this.#turns), signal)) {
      if (signal.aborted) return;
      this.#add(event);
    }
  }

  #add({ choices: [choice], usage }) {
    const turn = this.#turn;
    turn.answer += choice?.delta.content ?? "";
    turn.thinking += choice?.delta.reasoning_content ?? "";
    if (choice?.finish_reason === "length") turn.isCut = true;
    // Before the first token, the server does not know what was cached.
    if (usage?.completion_tokens) {
      turn.usage = usage;
      turn.firstTokenSeconds ??= this.#elapsed();
    }
    this.#update();
  }

  // What the model has written stays in the chat, as it does after Stop.
  #fail(error) {
    const status = hasOutput(this.#turn) ? "interrupted" : "failed";
    const file = fileAt(error.param, this.#turns);
    this.#end(status, describeError(error, file));
  }

  #end(status, error) {
    if (this.#turn.status !== "running") return;
    this.#turn.status = status;
    this.#turn.error = error;
    this.#aborter.abort();
    clearInterval(this.#clock);
    this.#update();
    this.#resolve();
  }

  #update() {
    this.#turn.seconds = this.#elapsed();
    this.#onChange();
  }

  #elapsed() {
    return (performance.now() - this.#started) / 1000;
  }
}

// Gives the last turn its rendered prompt, and its files their costs.
export async function explain(turns) {
  const turn = turns.at(-1);
  await whenAllRead(turns);
  for (const file of turn.files) {
    if (!file.numImages) await countTokens(file, turn);
  }
  const { prompt, count, images } = await fetchJson("tokenize", asRequest(turns));
  turn.prompt = prompt;
  turn.numPromptTokens = count;
  priceFiles(turn, images);
}

function whenAllRead(turns) {
  return Promise.all(turns.flatMap((turn) => turn.files).map(whenRead));
}
