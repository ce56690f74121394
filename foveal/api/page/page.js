// Connects the page's controls to the chat.

import { load, naming, save } from "./chat.js";
import { $ } from "./dom.js";
import * as pending from "./pending.js";
import { call, key } from "./server.js";
import { TurnView } from "./turn.js";

let turns = []; // those that the model will be sent, which are all but a failed last one
let running; // stops the answer that is on its way

const complain = (text) => ($("#problem").textContent = text);
const keep = () => save(turns).catch(() => complain("This browser will not keep the chat over a reload."));

async function findModel() {
  try {
    const { data } = await (await call("v1/models")).json();
    const chatting = data.filter((card) => card.capabilities.includes("completion"));
    const names = (chatting.length ? chatting : data).map((card) => card.id);
    $("#model").replaceChildren(...names.map((name) => new Option(name, name)));
    if (names.includes(sessionStorage.getItem("model"))) $("#model").value = sessionStorage.getItem("model");
    $("#unlock").hidden = true;
    $("#question").focus();
    complain("");
    pending.recount();
  } catch (error) {
    complain(error.status === 401 ? key.get() && "That key is wrong." : error.message);
    if (error.status !== 401) setTimeout(findModel, 2000);
  }
}

async function ask() {
  const [files, typed, chat] = [pending.takeAll(), $("#question").value.trim(), turns];
  const question = typed || (files.length ? $("#question").placeholder : "");
  if (!question) return;
  $("article.failed")?.remove();
  chat.push({ question, files, model: $("#model").value, detail: $("#detail").value, answer: "", thinking: "" });
  const view = new TurnView([...chat]);
  const { signal } = (running = new AbortController());
  [$("#question").value, $("#send").textContent, view.element.ariaBusy] = ["", "Stop", "true"];
  complain("");
  scrollTo(0, document.body.scrollHeight);
  keep();
  try {
    await view.answer(signal);
    await view.explain(signal).catch((error) => signal.aborted || complain(`The prompt cannot be shown. ${error.message}`));
  } catch (error) {
    view.show({ cost: signal.aborted ? "Stopped." : naming(error, chat) });
    if (!signal.aborted) {
      // What was asked goes back, to be asked again.
      view.element.classList.add("failed");
      chat.pop();
      files.forEach(pending.add);
      $("#question").value = [typed, $("#question").value].filter(Boolean).join("\n");
    }
  }
  await keep();
  [view.element.ariaBusy, $("#send").textContent, running] = ["false", "Ask", undefined];
}

$("#ask").onsubmit = (event) => {
  event.preventDefault();
  $("#question").focus();
  if (running) running.abort();
  else ask();
};
$("#question").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) ask();
};
addEventListener("locked", () => {
  $("#unlock").hidden = false;
  $("#key").focus();
});
$("#unlock").onsubmit = (event) => {
  event.preventDefault();
  key.set($("#key").value.trim());
  findModel();
};
$("#clear").onclick = () => {
  running?.abort();
  pending.takeAll();
  turns = [];
  keep();
  $("#turns").replaceChildren();
  $("#question").focus();
};
$("#detail").onchange = pending.recount;
$("#model").onchange = () => {
  sessionStorage.setItem("model", $("#model").value);
  pending.recount();
};
$("#add").onclick = () => $("#files").click();
$("#files").onchange = ({ target }) => pending.addFromDisk(target.files).then(() => (target.value = ""));
document.onpaste = ({ clipboardData }) => clipboardData.files.length && pending.addFromDisk(clipboardData.files);
document.ondragover = (event) => {
  event.preventDefault();
  document.body.classList.add("dropping");
};
document.ondragleave = () => document.body.classList.remove("dropping");
document.ondrop = (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  pending.addFromDisk(event.dataTransfer.files);
};

turns = await load().catch(() => []);
turns.forEach((turn, i) => new TurnView(turns.slice(0, i + 1)).show({ cost: turn.cost ?? "Stopped." }));
findModel();
