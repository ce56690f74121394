// Fills one turn in from the server, and shows it.

import { asCurl, asRequest } from "./chat.js";
import { $, copyOf, copyText, keepingInView, showFile } from "./dom.js";
import { count, describeCost } from "./pending.js";
import { call, events } from "./server.js";

// It shows the last of the turns. The others are the chat before it.
export class TurnView {
  constructor(turns) {
    [this.turns, this.turn, this.element] = [turns, turns.at(-1), copyOf("#turn")];
    const { element, turn } = this;
    $(".question", element).textContent = turn.question;
    $(".pictures", element).append(...turn.files.map(() => copyOf("#picture")));
    $(".curl", element).ontoggle = () => ($(".curl pre", element).textContent = asCurl(turns));
    $(".curl button", element).onclick = ({ target }) => copyText(target, asCurl(turns));
    $(".copy", element).onclick = ({ target }) => copyText(target, turn.answer.trim());
    $("#turns").append(element);
    this.show();
  }

  show(changes) {
    const { element } = this;
    const { answer, thinking, cost, prompt, files } = Object.assign(this.turn, changes);
    const setText = (selector, text = "") => {
      if ($(selector, element).textContent !== text) $(selector, element).textContent = text;
    };
    keepingInView(() => {
      setText(".answer", answer.trimStart());
      setText(".thinking pre", thinking);
      setText(".prompt pre", prompt);
      setText(".cost", cost);
      $(".thinking", element).hidden = !thinking;
      $(".prompt", element).hidden = !prompt;
      $(".copy", element).hidden = !answer;
    });
    if (!changes || changes.files) {
      const figures = element.querySelectorAll("figure");
      keepingInView(() => files.forEach((file, i) => showFile(figures[i], file, file.cost)));
    }
  }

  async answer(signal) {
    const { turn } = this;
    const started = performance.now();
    const elapsed = () => (performance.now() - started) / 1000;
    const tick = () => this.show({ cost: `${this.firstToken ? "Writing" : "Looking"}, ${elapsed().toFixed(0)} s` });
    const clock = setInterval(tick, 250);
    let isCut = false;
    try {
      for await (const event of events(await call("v1/chat/completions", asRequest(this.turns), signal))) {
        const [choice] = event.choices;
        const { content = "", reasoning_content: thought = "" } = choice?.delta ?? {};
        if (content || thought || choice?.finish_reason) this.firstToken ??= elapsed();
        this.usage = event.usage;
        isCut ||= choice?.finish_reason === "length";
        this.show({ answer: turn.answer + content, thinking: turn.thinking + thought });
      }
    } finally {
      clearInterval(clock);
    }
    const { usage, firstToken } = this;
    const cost = [
      `${usage.prompt_tokens} prompt tokens, ${usage.prompt_tokens_details.cached_tokens} cached`,
      `first token in ${firstToken.toFixed(2)} s`,
      `${usage.completion_tokens} written in ${(elapsed() - firstToken).toFixed(2)} s`,
      ...(isCut ? ["cut off at the length limit"] : []),
    ];
    this.show({ cost: cost.join(" · ") });
  }

  // Shows the prompt, and each file's share of the tokens and of the time to the first one.
  async explain(signal) {
    const { files } = this.turn;
    for (const file of files) if (!file.numImages) await count(file, this.turn, signal);
    const { prompt, images } = await (await call("tokenize", asRequest(this.turns), signal)).json();
    const sum = (list, measure) => list.reduce((total, item) => total + measure(item), 0);
    const own = images.slice(images.length - sum(files, (file) => file.numImages));
    const cached = this.usage.prompt_tokens_details.cached_tokens;
    const hitsOf = (image) => Math.min(Math.max(cached - image.start, 0), image.tokens);
    const missesOf = (image) => image.tokens - hitsOf(image);
    const secondsEach = this.firstToken / (sum(own, missesOf) || 1);
    for (const file of files) {
      const group = own.splice(0, file.numImages);
      const seconds = (secondsEach * sum(group, missesOf)).toFixed(2);
      file.cost = `${describeCost(file, group)}, ${sum(group, hitsOf)} cached, ${seconds} s`;
    }
    this.show({ prompt, files });
  }
}
