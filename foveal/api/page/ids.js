// Makes ids. crypto.randomUUID is missing over plain HTTP.

export function newId() {
  const words = crypto.getRandomValues(new Uint32Array(3));
  return Array.from(words, (word) => word.toString(36)).join("-");
}
