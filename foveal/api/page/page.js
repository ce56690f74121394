// Starts the page, and connects its controls to the open chat.

import { Chat } from "./chat.js";
import { backUpChats, deleteChat, findChat, findFirstChat, keepDraft, makeCurrent } from "./chats.js";
import { Conversation } from "./conversation.js";
import { $, ignoreDoubleClicksOnButtons, showProblem } from "./dom.js";
import { showHistory } from "./history.js";
import { connect } from "./models.js";
import { recountPending } from "./pending.js";

let conversation;

function open(chat) {
  if (chat === conversation?.chat) return;
  conversation?.close();
  makeCurrent(chat);
  conversation = new Conversation(chat);
}

async function openPastChat(id) {
  showProblem("");
  const chat = await findChat(id).catch(() => undefined);
  if (!chat) {
    showProblem("That chat is no longer in this browser.");
    return;
  }
  open(chat);
  conversation.completeTurns();
}

async function deletePastChat(id) {
  const isOpen = id === conversation.chat.id;
  if (isOpen) conversation.close();
  await deleteChat(id);
  if (isOpen) open(new Chat());
}

function connectQuestionBox() {
  $("#question").oninput = ({ target }) => conversation.setDraftText(target.value);
  $("#question").onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    // A key that is held down on Stop would go on to ask the draft.
    if (!event.repeat) conversation.ask();
  };
  $("#ask").onsubmit = (event) => {
    event.preventDefault();
    $("#question").focus();
    if (conversation.isAnswering) conversation.stop();
    else conversation.ask();
  };
}

function connectFiles() {
  function add(files, options) {
    if (!files.length) return;
    conversation.addFiles([...files], options);
    $("#question").focus();
  }
  $("#add").onclick = () => $("#files").click();
  $("#files").onchange = ({ target }) => {
    add(target.files, { isOnDisk: true });
    target.value = ""; // or choosing the same file again would be no change
  };
  document.onpaste = ({ clipboardData }) => add(clipboardData.files, { isOnDisk: false });
  document.ondragover = (event) => {
    event.preventDefault();
    document.body.classList.add("dropping");
  };
  document.ondragleave = () => document.body.classList.remove("dropping");
  document.ondrop = (event) => {
    const { files, types } = event.dataTransfer;
    document.body.classList.remove("dropping");
    if (files.length) event.preventDefault();
    // A picture that is dragged from another page comes with its markup.
    add(files, { isOnDisk: !types.includes("text/html") });
  };
}

function connectChatButtons() {
  $("#new-chat").onclick = () => {
    showProblem("");
    open(new Chat());
    $("#question").focus();
  };
  $("#show-history").onclick = async () => {
    await keepDraft(conversation.chat);
    showHistory(conversation.chat.id, { onOpen: openPastChat, onDelete: deletePastChat });
  };
}

async function start() {
  const chat = await findFirstChat();
  const typedMeanwhile = $("#question").value;
  chat.draft.text += typedMeanwhile;
  open(chat);
  if (typedMeanwhile) chat.save();

  ignoreDoubleClicksOnButtons();
  connectQuestionBox();
  connectFiles();
  connectChatButtons();
  addEventListener("pagehide", () => {
    conversation.stop();
    backUpChats();
  });
  connect({
    onChoice: recountPending,
    onConnect() {
      recountPending();
      conversation.completeTurns();
    },
  });
}

start();
