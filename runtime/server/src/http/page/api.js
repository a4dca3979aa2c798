// Requests to the server. Paths are relative, so the page also works under a proxy's prefix.

const byId = (id) => document.getElementById(id);

/** Keeps JSON until the tab is closed. Where the browser refuses, it lasts until a reload. */
const tab = {
  load(name) {
    try {
      return JSON.parse(sessionStorage.getItem(`sinter.${name}`));
    } catch {
      return null;
    }
  },
  save(name, value) {
    try {
      sessionStorage.setItem(`sinter.${name}`, JSON.stringify(value));
    } catch {
      // Storage is off or full.
    }
  },
};

let apiKey = tab.load("key");

/** Asks for a key for as long as the server wants another. Any other refusal is thrown, with its message. */
async function request(path, options = {}) {
  for (;;) {
    const headers = { "content-type": "application/json", ...(apiKey && { authorization: `Bearer ${apiKey}` }) };
    const response = await fetch(path, { ...options, headers }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    const refusal = (await response.json().catch(() => null))?.error;
    if (response.status === 401 && (await askForKey())) continue;
    const error = new Error(`The server answered ${response.status}: ${refusal?.message ?? response.statusText}`);
    throw Object.assign(error, { code: refusal?.code });
  }
}

/** Resolves to whether one was given. */
function askForKey() {
  const dialog = byId("key-dialog");
  byId("key-reason").textContent = apiKey ? "The server refused that key. Try another." : "This server needs an API key.";
  byId("key").value = dialog.returnValue = "";
  if (!dialog.open) dialog.showModal();
  return new Promise((resolve) => {
    const take = () => {
      const isGiven = dialog.returnValue === "use";
      if (isGiven) tab.save("key", (apiKey = byId("key").value.trim()));
      resolve(isGiven);
    };
    dialog.addEventListener("close", take, { once: true });
  });
}

/** Only those that can chat. */
async function listModels(signal) {
  const { data } = await (await request("v1/models", { signal })).json();
  return data.filter(({ capabilities }) => capabilities.includes("completion"));
}

/** Yields the chunks of a streamed answer. A stream that fails or is cut short throws. */
async function* streamChat(model, messages, signal) {
  const body = JSON.stringify({ model, messages, stream: true });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(`The answer failed: ${chunk.error.message}`);
      yield chunk;
    }
  }
}
