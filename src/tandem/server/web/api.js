// Calls to the server. Paths are relative, so the page also works under a proxy's prefix.

export const byId = (id) => document.getElementById(id);

let keyEntered = null;

function askForKey() {
  keyEntered ??= new Promise((resolve) => {
    const dialog = byId("key-dialog");
    dialog.onclose = () => {
      sessionStorage.setItem("key", byId("key").value);
      keyEntered = null;
      resolve();
    };
    dialog.showModal();
  });
  return keyEntered;
}

export async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem("key");
    const headers = { "content-type": "application/json" };
    if (key) headers.authorization = `Bearer ${key}`;
    const response = await fetch(path, { ...options, headers });
    if (response.ok) return response;
    if (response.status !== 401) {
      const body = await response.json().catch(() => null);
      throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
    }
    if (key === sessionStorage.getItem("key")) await askForKey();
  }
}

export async function* streamEvents(path, body, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
