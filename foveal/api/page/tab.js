// Remembers small values for as long as the tab is open, over its reloads too.

const unstored = new Map(); // what a browser whose storage is off or full has refused

export function recall(name) {
  if (unstored.has(name)) return unstored.get(name);
  try {
    return sessionStorage.getItem(name) ?? "";
  } catch {
    return "";
  }
}

export function remember(name, value) {
  try {
    sessionStorage.setItem(name, value);
    unstored.delete(name);
  } catch {
    unstored.set(name, value);
  }
}
