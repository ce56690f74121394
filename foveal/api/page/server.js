// Talks to the server. Each failure becomes an Error whose message can be shown as it is.

export const key = {
  get: () => sessionStorage.getItem("key") ?? "",
  set: (text) => sessionStorage.setItem("key", text),
};

export async function call(path, body, signal) {
  // By the second header the server knows its own page, even behind a proxy that replaces Host.
  const headers = { "Content-Type": "application/json", "X-Foveal-Page": "1" };
  if (key.get()) headers.Authorization = `Bearer ${key.get()}`;
  const options = { method: body ? "POST" : "GET", headers, signal, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server cannot be reached. Try again once it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("locked"));
  const { error } = await response.json().catch(() => ({}));
  const message = error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status, param: error?.param });
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  for (let rest = "", read; !(read = await next()).done; ) {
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
