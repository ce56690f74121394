// Whatever comes from the server or the model is inserted as text, never as markup.

const $ = (selector, within = document) => within.querySelector(selector);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);

const MAX_TOKENS = 1024; // a small model can repeat itself until its context is full
let key = sessionStorage.getItem("key") ?? "";
let model;
let messages = [];
let pending = []; // files to go with the next question
let running; // stops the answer that is on its way

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  if (response.ok) return response;
  if (response.status === 401) {
    $("#unlock").hidden = false;
    $("#key").focus();
  }
  const stated = await response.json().catch(() => null);
  const message = stated?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function findModel() {
  try {
    model = (await (await call("v1/models")).json()).data[0].id;
    $("#model").textContent = model;
    $("#problem").textContent = "";
    $("#unlock").hidden = true;
    $("#question").focus();
  } catch (error) {
    const isLocked = error.status === 401;
    $("#problem").textContent = isLocked ? key && "That key is wrong." : error.message;
    if (error.status === 503) setTimeout(findModel, 2000);
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The connection was lost before the answer ended.");
}

async function addFiles(files) {
  for (const file of [...files]) {
    const reader = new FileReader();
    await new Promise((resolve) => {
      reader.onloadend = resolve;
      reader.readAsDataURL(file);
    });
    if (reader.error) $("#problem").textContent = `${file.name} cannot be read.`;
    else pending.push({ name: file.name, url: reader.result, isPdf: file.type.endsWith("/pdf") });
  }
  showPending();
  $("#question").focus();
}

function preview(file) {
  if (file.isPdf) return make("span", { textContent: file.name });
  return make("img", { src: file.url, alt: file.name });
}

function showPending() {
  const items = pending.map((file) => {
    const remove = make("button", { type: "button", textContent: "×" });
    remove.ariaLabel = `Remove ${file.name}`;
    remove.onclick = () => {
      pending = pending.filter((other) => other !== file);
      addFiles([]);
    };
    const item = make("li");
    item.append(preview(file), remove);
    return item;
  });
  $("#pending").replaceChildren(...items);
}

function asPart(file) {
  const detail = $("#detail").value;
  if (file.isPdf) return { type: "file", file: { file_data: file.url, detail } };
  return { type: "image_url", image_url: { url: file.url, detail } };
}

// On standard input, as an image is longer than a command's argument may be.
function asCurl(request) {
  const url = new URL("v1/chat/completions", location.href);
  const bearer = key ? ' -H "Authorization: Bearer $FOVEAL_API_KEY"' : "";
  const command = `curl -N '${url}' -H 'Content-Type: application/json'${bearer} --data-binary @-`;
  return `${command} <<'JSON'\n${JSON.stringify(request)}\nJSON`;
}

function newTurn(question, files, request) {
  const turn = $("#turn").content.firstElementChild.cloneNode(true);
  $(".question", turn).textContent = question;
  $(".curl", turn).ontoggle = () => ($(".curl pre", turn).textContent = asCurl(request));
  for (const file of files) {
    const figure = make("figure");
    figure.append(preview(file), make("figcaption"));
    $(".pictures", turn).append(figure);
  }
  $("#turns").append(turn);
  return turn;
}

function keepingInView(change) {
  const wasAtEnd = innerHeight + scrollY > document.body.scrollHeight - 80;
  change();
  if (wasAtEnd) scrollTo(0, document.body.scrollHeight);
}

async function showAnswer(turn, request, signal) {
  const started = performance.now();
  const elapsed = () => (performance.now() - started) / 1000;
  const answer = { text: "" };
  const clock = setInterval(() => {
    const doing = answer.firstToken ? "Writing" : "Looking";
    $(".cost", turn).textContent = `${doing}, ${elapsed().toFixed(0)} s`;
  }, 250);
  try {
    for await (const event of events(await call("v1/chat/completions", request, signal))) {
      const [choice] = event.choices;
      const { content = "", reasoning_content: thought = "" } = choice?.delta ?? {};
      if (content || thought || choice?.finish_reason) answer.firstToken ??= elapsed();
      answer.text += content;
      answer.usage = event.usage;
      answer.isCut ||= choice?.finish_reason === "length";
      keepingInView(() => {
        $(".answer", turn).textContent = answer.text.trimStart();
        $(".thinking pre", turn).append(thought);
        if (thought) $(".thinking", turn).hidden = false;
      });
    }
  } finally {
    clearInterval(clock);
  }
  return { ...answer, seconds: elapsed() };
}

function showCost(turn, { usage, firstToken, seconds, isCut }) {
  const cached = usage.prompt_tokens_details.cached_tokens;
  $(".cost", turn).textContent = [
    `${usage.prompt_tokens} prompt tokens, ${cached} cached`,
    `first token in ${firstToken.toFixed(2)} s`,
    `${usage.completion_tokens} written in ${(seconds - firstToken).toFixed(2)} s`,
    ...(isCut ? ["cut off at the length limit"] : []),
  ].join(" · ");
}

async function showPrompt(turn, request, { usage, firstToken }, files) {
  const { prompt, images } = await (await call("tokenize", request)).json();
  $(".prompt pre", turn).textContent = prompt;
  $(".prompt", turn).hidden = false;
  if (!files.length) return;
  const earlier = request.messages.slice(0, -1);
  const before = earlier.length ? await (await call("tokenize", { messages: earlier })).json() : null;
  const own = images.slice(before?.images.length ?? 0);
  // A PDF is several images, so with one the files can only be counted together.
  const groups = own.length === files.length ? own.map((image) => [image]) : [own];
  const cached = usage.prompt_tokens_details.cached_tokens;
  const sum = (group, count) => group.reduce((total, image) => total + count(image), 0);
  const hitsOf = (image) => Math.min(Math.max(cached - image.start, 0), image.tokens);
  const numNew = sum(own, (image) => image.tokens - hitsOf(image));
  groups.forEach((group, i) => {
    const [tokens, hits] = [sum(group, (image) => image.tokens), sum(group, hitsOf)];
    const seconds = numNew ? (firstToken * (tokens - hits)) / numNew : 0;
    const count = group.length > 1 ? `${group.length} images, ` : "";
    const caption = `${count}${tokens} tokens, ${hits} cached, ${seconds.toFixed(2)} s`;
    turn.querySelectorAll("figcaption")[i].textContent = caption;
  });
}

async function ask() {
  const [files, typed, chat] = [pending, $("#question").value.trim(), messages];
  const question = typed || (files.length ? $("#question").placeholder : "");
  if (!question) return;
  const message = { role: "user", content: [...files.map(asPart), { type: "text", text: question }] };
  const request = { model, messages: [...chat, message], max_tokens: MAX_TOKENS };
  Object.assign(request, { stream: true, stream_options: { include_usage: true } });
  const turn = newTurn(question, files, request);
  [pending, running] = [[], new AbortController()];
  [$("#question").value, $("#problem").textContent, $("#send").textContent] = ["", "", "Stop"];
  showPending();
  scrollTo(0, document.body.scrollHeight);
  try {
    const answer = await showAnswer(turn, request, running.signal);
    chat.push(message, { role: "assistant", content: answer.text.trim() });
    showCost(turn, answer);
    await showPrompt(turn, request, answer, files).catch((error) => {
      $("#problem").textContent = `The prompt cannot be shown. ${error.message}`;
    });
  } catch (error) {
    const isStopped = running.signal.aborted;
    $(".cost", turn).textContent = isStopped ? "Stopped." : error.message;
    turn.classList.toggle("failed", !isStopped);
    // The turn is no part of the chat, so what was asked goes back to be asked again.
    if (chat === messages) {
      pending.unshift(...files);
      $("#question").value ||= typed;
      showPending();
    }
  }
  [turn.ariaBusy, $("#send").textContent, running] = ["false", "Ask", undefined];
  scrollTo(0, document.body.scrollHeight);
}

$("#ask").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else ask();
};
$("#question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) ask();
};
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", (key = $("#key").value.trim()));
  findModel();
};
$("#clear").onclick = () => {
  running?.abort();
  [messages, pending] = [[], []];
  $("#turns").replaceChildren();
  addFiles([]);
};
$("#add").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => addFiles(target.files).then(() => (target.value = ""));
document.onpaste = ({ clipboardData }) => clipboardData.files.length && addFiles(clipboardData.files);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  addFiles(event.dataTransfer.files);
};
findModel();
