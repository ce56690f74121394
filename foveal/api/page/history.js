// Shows the list of past chats.

import { listChats } from "./chats.js";
import { $, copyOf, setText } from "./dom.js";

const MAX_TITLE_LENGTH = 80;
const DATE_FORMAT = { dateStyle: "medium", timeStyle: "short" };

// `actions` has `onOpen(id)` and `onDelete(id)`.
export async function showHistory(currentId, actions) {
  const records = await listChats();
  $("#chats").replaceChildren(...records.map((record) => makeItem(record, currentId, actions)));
  if (!$("#history").open) $("#history").showModal();
}

function makeItem(record, currentId, actions) {
  const item = copyOf("#past-chat");
  const title = titleOf(record);
  setText($(".title", item), title);
  setText($(".note", item), new Date(record.updated).toLocaleString(undefined, DATE_FORMAT));

  const openButton = $(".open", item);
  openButton.ariaCurrent = String(record.id === currentId);
  openButton.onclick = async () => {
    await actions.onOpen(record.id);
    $("#history").close();
    $("#question").focus();
  };

  const deleteButton = $(".delete", item);
  deleteButton.ariaLabel = `Delete ${title}`;
  deleteButton.onclick = async () => {
    if (!confirm(`Delete "${title}" and its files from this browser?`)) return;
    await actions.onDelete(record.id);
    await showHistory(currentId, actions);
    $("#close-history").focus();
  };
  return item;
}

function titleOf({ turns, draft }) {
  const title = turns[0]?.question || draft.text.trim() || draft.files[0]?.name || "Draft";
  const characters = [...title];
  if (characters.length <= MAX_TITLE_LENGTH) return title;
  return `${characters.slice(0, MAX_TITLE_LENGTH).join("")}…`;
}

$("#close-history").onclick = () => $("#history").close();
