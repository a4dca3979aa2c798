// The conversation and its controls.

/** What is said of an answer that did not end by itself. */
const ENDINGS = { length: "cut off at the limit on tokens or context", stopped: "stopped", failed: "interrupted" };

/** Each is `{ question, images, model, reasoning, answer, ending, timings }`. */
let turns = tab.load("turns") ?? [];
/** The `turn` whose answer is being written, and the `stop` of its request. */
let running = null;
/** The data URLs of the next message's images, and the names of the models that take any. */
let attached = [];
let seeing = [];

const hasOutput = (turn) => turn.answer !== "" || turn.reasoning !== "";

function send() {
  const question = byId("prompt").value;
  const images = attached;
  if (running || (question.trim() === "" && images.length === 0)) return;
  setDraft("");
  setAttached([]);
  answer(question, images, () => {
    setDraft([question, byId("prompt").value].filter(Boolean).join("\n\n"));
    setAttached([...images, ...attached]);
  });
}

function retry() {
  const earlier = turns.pop();
  answer(earlier.question, earlier.images, () => turns.push(earlier));
}

/** Adds a turn. If that ends early with nothing written, it is taken back, and `undo` restores what it replaced. */
async function answer(question, images, undo) {
  const messages = [...turns.flatMap(messagesOf), userMessage(question, images)];
  const turn = { question, images, model: "", reasoning: "", answer: "", ending: "failed", timings: null };
  const stop = new AbortController();
  running = { turn, stop };
  turns.push(turn);
  byId("error").textContent = "";
  show();
  byId("log").scrollTop = byId("log").scrollHeight;
  byId("prompt").focus();
  try {
    if (byId("model").value === "") await loadModels(stop.signal);
    turn.model = byId("model").value;
    for await (const { choices, timings } of streamChat(turn.model, messages, stop.signal)) {
      turn.reasoning += choices[0]?.delta.reasoning_content ?? "";
      turn.answer += choices[0]?.delta.content ?? "";
      turn.ending = choices[0]?.finish_reason ?? turn.ending;
      turn.timings = timings ?? turn.timings;
      showSoon();
    }
  } catch (error) {
    if (stop.signal.aborted) turn.ending = "stopped";
    else showError(error);
    if (!hasOutput(turn) && turns.at(-1) === turn) {
      turns.pop();
      undo();
    }
    // The server may have been started again with other models.
    if (error.code === "model_not_found") loadModels().catch(showError);
  }
  running = null;
  show();
  save();
}

function userMessage(text, images = []) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role: "user", content: parts.length > 0 ? [...parts, { type: "text", text }] : text };
}

function messagesOf({ question, images, reasoning, answer }) {
  return [
    userMessage(question, images),
    { role: "assistant", content: answer, ...(reasoning && { reasoning_content: reasoning }) },
  ];
}

async function loadModels(signal) {
  const models = await listModels(signal);
  const names = models.map(({ id }) => id);
  seeing = models.filter(({ capabilities }) => capabilities.includes("multimodal")).map(({ id }) => id);
  const chosen = byId("model").value || tab.load("model");
  byId("model").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  offerImages();
}

function offerImages() {
  byId("attach").hidden = !seeing.includes(byId("model").value);
}

async function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.error) showError(reader.error);
    else setAttached([...attached, reader.result]);
  }
}

function setAttached(images) {
  attached = images;
  const buttons = images.map((url, index) => {
    const button = Object.assign(document.createElement("button"), { title: "Remove this image" });
    button.onclick = () => setAttached(attached.filter((_, other) => other !== index));
    button.append(thumbnail(url));
    return button;
  });
  followingTheEnd(() => byId("images").replaceChildren(...buttons));
}

const thumbnail = (src) => Object.assign(new Image(), { src, alt: "An attached image" });

/** A question that has no answer yet is kept as part of the draft. */
function save() {
  const waiting = turns.filter((turn) => turn === running?.turn && !hasOutput(turn));
  tab.save("turns", turns.filter((turn) => !waiting.includes(turn)));
  tab.save("draft", [waiting[0]?.question, byId("prompt").value].filter(Boolean).join("\n\n"));
  tab.save("model", byId("model").value || tab.load("model"));
}

function setDraft(text) {
  byId("prompt").value = text;
  fitDraft();
}

function fitDraft() {
  const box = byId("prompt");
  followingTheEnd(() => {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight + box.offsetHeight - box.clientHeight}px`;
  });
}

function showError(error) {
  followingTheEnd(() => (byId("error").textContent = error.message));
}

/** Keeps the end of the conversation in view through a change, unless the reader has scrolled up. */
function followingTheEnd(change) {
  const log = byId("log");
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  change();
  if (isAtEnd) log.scrollTop = log.scrollHeight;
}

let isShowDue = false;

function showSoon() {
  if (isShowDue) return;
  isShowDue = true;
  requestAnimationFrame(() => {
    isShowDue = false;
    show();
  });
}

function show() {
  followingTheEnd(showTurns);
  if (!running && document.activeElement === byId("stop")) byId("prompt").focus();
  byId("send").hidden = running !== null;
  byId("stop").hidden = running === null;
  setText(byId("status"), running ? "Answering" : turns.length > 0 ? "The answer has ended" : "");
}

/** Only the last turn ever changes. */
function showTurns() {
  const sections = byId("turns").children;
  while (sections.length > turns.length) sections[turns.length].remove();
  for (let index = Math.max(0, sections.length - 1); index < turns.length; index++) {
    if (!sections[index]) byId("turns").append(byId("turn").content.firstElementChild.cloneNode(true));
    showTurn(sections[index], turns[index]);
  }
}

function showTurn(section, turn) {
  const part = (selector) => section.querySelector(selector);
  const isRunning = turn === running?.turn;
  section.ariaBusy = isRunning;
  setText(part(".question"), turn.question);
  if (section.shownImages !== turn.images) part(".images").replaceChildren(...(turn.images ?? []).map(thumbnail));
  section.shownImages = turn.images;
  part(".reasoning").hidden = turn.reasoning.trim() === "";
  setText(part("summary"), isRunning && turn.answer === "" ? "Thinking…" : "Reasoning");
  setMarkdown(part(".reasoning .markdown"), turn.reasoning);
  setMarkdown(part(".answer"), turn.answer);
  setText(part(".facts"), isRunning ? (hasOutput(turn) ? "Writing…" : "Waiting for the first token…") : factsOf(turn));
}

function factsOf({ model, timings, ending }) {
  const count = timings && `${timings.predicted_n} ${timings.predicted_n === 1 ? "token" : "tokens"}`;
  const speed = timings?.predicted_n > 1 && `${timings.predicted_per_second.toFixed(1)} tokens/s`;
  return [model, count, speed, ENDINGS[ending]].filter(Boolean).join(" · ");
}

function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** `navigator.clipboard` is absent on plain HTTP from another machine, which is how this server is often reached. */
function copy(button) {
  const index = [...byId("turns").children].indexOf(button.closest(".turn"));
  const text = button.closest(".code")?.querySelector("code").textContent ?? turns[index].answer;
  document.oncopy = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
  document.oncopy = null;
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

function watchControls() {
  byId("composer").onsubmit = (event) => {
    event.preventDefault();
    send();
  };
  byId("model").onchange = offerImages;
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = ({ target }) => attach([...target.files]).then(() => (target.value = ""));
  byId("prompt").onpaste = ({ clipboardData }) => {
    if (!byId("attach").hidden) attach([...clipboardData.files].filter(({ type }) => type.startsWith("image/")));
  };
  byId("prompt").oninput = fitDraft;
  byId("prompt").onkeydown = (event) => {
    // Enter also confirms a word in an input method. Safari reports that only through the key code.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    send();
  };
  byId("stop").onclick = () => running?.stop.abort();
  byId("clear").onclick = () => {
    running?.stop.abort();
    turns = [];
    byId("error").textContent = "";
    show();
    byId("prompt").focus();
  };
  byId("turns").onclick = ({ target }) => {
    if (target.matches(".retry")) retry();
    if (target.matches(".copy")) copy(target);
  };
  addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !byId("key-dialog").open) running?.stop.abort();
  });
  addEventListener("resize", fitDraft);
  document.addEventListener("visibilitychange", save);
}

watchControls();
setDraft(tab.load("draft") ?? "");
show();
loadModels().catch(showError);
