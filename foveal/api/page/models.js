// Lists the server's models, and asks for its API key if it has one.

import { $, setText } from "./dom.js";
import { fetchJson } from "./server.js";
import { recall, remember } from "./tab.js";
import { describeError } from "./wording.js";

const RETRY_MS = 2000;

export function choices() {
  return { model: $("#model").value, detail: $("#detail").value };
}

// `onConnect` is called whenever the server has let the page in, and `onChoice` after a choice.
export function connect({ onConnect, onChoice }) {
  for (const name of ["model", "detail"]) {
    $(`#${name}`).onchange = ({ target }) => {
      remember(name, target.value);
      onChoice();
    };
  }
  restoreChoice("detail");

  addEventListener("locked", askForKey);
  $("#key").oninput = () => setText($("#wrong-key"), "");
  $("#unlock").onsubmit = (event) => {
    event.preventDefault();
    remember("key", $("#key").value.trim());
    listModels(onConnect);
  };
  listModels(onConnect);
}

async function listModels(onConnect) {
  let cards;
  try {
    cards = (await fetchJson("v1/models")).data;
  } catch (error) {
    if (error.status === 401) {
      setText($("#offline"), "");
      setText($("#wrong-key"), recall("key") ? "That key is wrong." : "");
    } else {
      setText($("#offline"), describeError(error));
      setTimeout(() => listModels(onConnect), RETRY_MS);
    }
    return;
  }
  showModels(cards);
  setText($("#offline"), "");
  if (!$("#unlock").hidden) $("#question").focus();
  $("#unlock").hidden = true;
  onConnect();
}

function showModels(cards) {
  const chatCards = cards.filter((card) => card.capabilities.includes("completion"));
  const shown = chatCards.length ? chatCards : cards;
  $("#model").replaceChildren(...shown.map((card) => new Option(card.id, card.id)));
  restoreChoice("model");
}

function restoreChoice(name) {
  const options = [...$(`#${name}`).options];
  const option = options.find(({ value }) => value === recall(name));
  if (option) option.selected = true;
}

function askForKey() {
  if (!$("#unlock").hidden) return;
  $("#unlock").hidden = false;
  $("#key").focus();
}
