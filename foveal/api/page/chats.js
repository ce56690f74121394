// Finds the chats: those that the browser has stored, and those that only this tab holds.

import { Chat } from "./chat.js";
import { $, setText, showProblem } from "./dom.js";
import { convertReleasedTurns } from "./released.js";
import * as store from "./store.js";
import { recall, remember } from "./tab.js";

// Every chat that this tab has opened and not let go. One that cannot be saved stays reachable.
const held = new Set();
let current;

// Makes a chat the one that this tab shows, and shows again after a reload.
export function makeCurrent(chat) {
  if (current) keepDraft(current);
  current = chat;
  hold(chat);
  noteSave();
}

// Saves a chat's draft. If another tab has typed over it, that makes this version a second chat.
export async function keepDraft(chat) {
  await chat.flush();
  const record = await findRecord(chat.id);
  if (chat.isOutdatedBy(record) && chat.hasDraftMissingFrom(record)) await chat.save();
}

function findRecord(id) {
  return store.readRecord(id).catch(() => undefined);
}

function hold(chat) {
  held.add(chat);
  chat.onsave = () => {
    held.add(chat);
    noteSave();
  };
  return chat;
}

function noteSave() {
  for (const chat of held) {
    const isFinished = chat.isEmpty || (chat.isSaved && !chat.isAtRisk);
    if (isFinished && chat !== current) held.delete(chat);
  }
  if (current) remember("chat", current.id);
  const unsaved = [...held].find((chat) => chat.saveError && !chat.isEmpty);
  setText($("#unsaved"), unsaved ? describeSaveError(unsaved.saveError) : "");
}

function describeSaveError(error) {
  const risk = "What is not saved is lost when this tab closes or reloads.";
  if (error.name === "QuotaExceededError") {
    return `This browser's storage is full. Delete some past chats. ${risk}`;
  }
  return `This browser does not let the page keep chats. ${risk}`;
}

// Returns the chat that the tab had before its reload, or else an earlier release's, or a new one.
export async function findFirstChat() {
  const id = recall("chat");
  const restored = await restoreBackups();
  let chat = restored.find((candidate) => candidate.id === id);
  try {
    const released = await adoptReleasedChat();
    chat ??= (await findChat(id)) ?? released;
  } catch {
    if (id && !chat) showProblem("This browser does not let the page read its past chats.");
  }
  for (const unsaved of restored) hold(unsaved).save();
  return chat ?? new Chat();
}

function findHeld(id) {
  return [...held].find((chat) => chat.id === id);
}

export async function findChat(id) {
  const chat = findHeld(id);
  if (chat && !chat.isOutdatedBy(await findRecord(id))) return chat;
  const record = await store.readRecord(id);
  if (!record) return undefined;
  return withoutLostFiles(Chat.fromRecord(record, await store.readUrls(id)));
}

function withoutLostFiles(chat) {
  const names = chat.dropLostFiles();
  if (names.length) showProblem(`This browser did not keep ${names.join(", ")}. Add what you need again.`);
  return chat;
}

// Returns the chats' records, the latest first.
export async function listChats() {
  const stored = await store.readRecords().catch(() => []);
  const records = new Map(stored.map((record) => [record.id, record]));
  for (const chat of held) {
    if (chat.isOutdatedBy(records.get(chat.id))) continue;
    if (chat.isEmpty) records.delete(chat.id);
    else records.set(chat.id, chat.toRecord());
  }
  return [...records.values()].sort((a, b) => b.updated - a.updated);
}

export async function deleteChat(id) {
  await findHeld(id)?.clear();
  await store.erase(id).catch(() => {}); // if that failed, the list still has the chat
  const unsaved = [...held].filter((chat) => chat.saveError);
  await Promise.all(unsaved.map((chat) => chat.save())); // there may be room for them now
}

// The old entry is erased only once the new one is whole.
async function adoptReleasedChat() {
  const turns = await store.readReleasedTurns();
  if (!turns?.length) return undefined;
  const chat = hold(new Chat());
  chat.turns = convertReleasedTurns(turns);
  await chat.save();
  if (chat.isSaved) await store.eraseReleasedTurns();
  else await store.erase(chat.id); // or each visit would leave another copy without its files
  return chat;
}

// A closing page cannot wait for IndexedDB, so its last changes go to the tab's own storage.
// So does a saved chat, which another tab may have changed or deleted.
export function backUpChats() {
  const chats = [...held].filter((chat) => !chat.isSaved || !chat.isEmpty);
  remember("backups", JSON.stringify(chats.map((chat) => chat.toBackup())));
}

async function restoreBackups() {
  const backups = JSON.parse(recall("backups") || "[]");
  const chats = [];
  for (const backup of backups) {
    if (await isRedundant(backup)) continue;
    const urls = await store.readUrls(backup.record.id).catch(() => new Map());
    chats.push(withoutLostFiles(Chat.fromBackup(backup, urls)));
  }
  remember("backups", "");
  return chats;
}

// Saving such a backup would only make a second copy of its chat.
async function isRedundant(backup) {
  if (!backup.isSaved) return false;
  const record = await findRecord(backup.record.id);
  if (!record) return false;
  const chat = Chat.fromBackup(backup, new Map());
  return !chat.hasDraftMissingFrom(record);
}

// A tab that is closed takes its backups with it, and a hidden one may be closed without notice.
document.addEventListener("visibilitychange", () => {
  if (document.hidden) current?.flush();
});
addEventListener("beforeunload", (event) => {
  current?.flush();
  if ([...held].some((chat) => chat.isAtRisk)) event.preventDefault();
});
// A page that comes back from the browser's history still has its chats.
addEventListener("pageshow", (event) => {
  if (event.persisted) remember("backups", "");
});
