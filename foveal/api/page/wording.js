// Words the server's errors for the page's user. The server writes them for a program's author.

const MESSAGES_BY_STATUS = {
  401: "The server needs its API key. Enter it, and ask again.",
  413: "This is too large for the server. Use smaller files, or start a new chat.",
};
const MESSAGES_BY_CODE = {
  origin_not_allowed:
    "The server does not accept its page under this name. Open it by the server's address.",
  model_not_found: "The server no longer has this model. Reload the page, and choose another.",
  unsupported_task: "This model cannot chat.",
  images_not_supported: "This model reads text alone. Remove the files, or choose another model.",
  engine_lost: "The model stopped unexpectedly. Ask again.",
};
// Each of these replaces the last sentence of the server's message, which is its remedy.
const REMEDIES_BY_CODE = {
  context_length_exceeded: "Ask with less text or fewer files, set Detail to low, or start a new chat.",
  too_many_images: "Remove some files, or start a new chat.",
  image_too_large: "Use a smaller file.",
};
const LAST_SENTENCE = /(?<=\. )[A-Z](?:(?!\. ).)*$/;
const FLAG = / \(--[\w-]+\)/g;
const ADVICE_ABOUT_LINKS = / Use the file's direct link\./;

// `file` is the one that the error is about, if any.
export function describeError(error, file) {
  const message = MESSAGES_BY_STATUS[error.status] ?? MESSAGES_BY_CODE[error.code];
  if (message) return message;

  let reason = error.message.replace(FLAG, "").replace(ADVICE_ABOUT_LINKS, "");
  if (error.param) reason = reason.replace(`${error.param}: `, "");
  const remedy = REMEDIES_BY_CODE[error.code];
  if (remedy) reason = reason.replace(LAST_SENTENCE, remedy);
  if (file) return `${file.name}: ${reason}`;
  return reason.charAt(0).toUpperCase() + reason.slice(1);
}
