// Keeps chats in IndexedDB, as photos would not fit in localStorage.
//
//   chats   each chat's record, by its id
//   files   each file's data URL, by [chat id, file id], so that typing rewrites no photo
//   chat    an earlier release's only chat, under "turns", until it is moved to the other two

const VERSION = 2;

let connection; // a promise of the database

function connect() {
  connection ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("foveal", VERSION);
    opening.onupgradeneeded = () => createStores(opening.result);
    opening.onerror = () => reject(opening.error);
    opening.onblocked = () => reject(new Error("Another tab holds the database."));
    opening.onsuccess = () => {
      const database = opening.result;
      // The user may clear the site's data, or a later release may upgrade it in another tab.
      database.onclose = forgetConnection;
      database.onversionchange = () => {
        database.close();
        forgetConnection();
      };
      resolve(database);
    };
  });
  connection.catch(forgetConnection);
  return connection;
}

function forgetConnection() {
  connection = undefined;
}

function createStores(database) {
  database.createObjectStore("chats", { keyPath: "id" });
  database.createObjectStore("files");
  if (!database.objectStoreNames.contains("chat")) database.createObjectStore("chat");
}

// Runs `work` on the stores, and returns its result once that is committed.
async function transact(mode, work) {
  const database = await connect();
  const transaction = database.transaction(["chats", "files", "chat"], mode);
  const committed = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const stores = {
    chats: transaction.objectStore("chats"),
    files: transaction.objectStore("files"),
    released: transaction.objectStore("chat"),
  };
  const [result] = await Promise.all([work(stores), committed]);
  return result;
}

function resultOf(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

// An array sorts after every string, so this spans all of one chat's keys.
function filesOf(chatId) {
  return IDBKeyRange.bound([chatId], [chatId, []]);
}

export function readRecords() {
  return transact("readonly", ({ chats }) => resultOf(chats.getAll()));
}

export function readRecord(id) {
  return transact("readonly", ({ chats }) => resultOf(chats.get(id)));
}

// Returns a map from each file's id to its data URL.
export function readUrls(chatId) {
  return transact("readonly", async ({ files }) => {
    const keys = await resultOf(files.getAllKeys(filesOf(chatId)));
    const urls = await resultOf(files.getAll(filesOf(chatId)));
    return new Map(keys.map(([, fileId], index) => [fileId, urls[index]]));
  });
}

// Writes a record if `mayReplace` accepts the stored one, and says whether it did.
export function writeRecord(record, mayReplace) {
  return transact("readwrite", async ({ chats }) => {
    const stored = await resultOf(chats.get(record.id));
    if (stored && !mayReplace(stored)) return false;
    chats.put(record);
    return true;
  });
}

// Makes the chat's stored files be these. Only the new ones are written.
export function writeFiles(chatId, chatFiles) {
  return transact("readwrite", async ({ files }) => {
    const keys = await resultOf(files.getAllKeys(filesOf(chatId)));
    const storedIds = keys.map(([, fileId]) => fileId);
    for (const id of storedIds) {
      if (!chatFiles.some((file) => file.id === id)) files.delete([chatId, id]);
    }
    for (const { id, url } of chatFiles) {
      if (url && !storedIds.includes(id)) files.put(url, [chatId, id]);
    }
  });
}

export function erase(chatId) {
  return transact("readwrite", ({ chats, files }) => {
    chats.delete(chatId);
    files.delete(filesOf(chatId));
  });
}

export function readReleasedTurns() {
  return transact("readonly", ({ released }) => resultOf(released.get("turns")));
}

export function eraseReleasedTurns() {
  return transact("readwrite", ({ released }) => resultOf(released.delete("turns")));
}
