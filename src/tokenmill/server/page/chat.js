// Ties the page together: sending, stopping, and saying what went wrong.

import { describeModel, streamChat } from "./api.js";
import * as pictures from "./pictures.js";
import * as settings from "./settings.js";
import { keepingTheEndInView, Turn } from "./transcript.js";

const element = (id) => document.getElementById(id);
const message = element("message");

let turns = [];
let running = null; // the AbortController of the reply that is being written

async function send() {
  if (pictures.areLoading()) await pictures.loaded();
  if (running || !(message.value.trim() || pictures.areAttached()) || !settings.areValid()) return;
  const turn = new Turn(message.value, pictures.detach());
  const body = { messages: conversationEndingIn(turn), ...settings.sampling() };
  const controller = new AbortController();
  turns.push(turn);
  showProblem(null);
  setDraft("");
  setRunning(controller);
  try {
    for await (const chunks of streamChat(body, settings.key(), controller.signal)) turn.add(chunks);
    turn.end();
    if (!element("model").textContent) showModel();
  } catch (error) {
    turn.end(controller.signal.aborted ? "stopped" : "cut short");
    if (!turn.answer) takeBack(turn);
    if (!controller.signal.aborted) showProblem(error);
  } finally {
    setRunning(null);
  }
}

function conversationEndingIn(last) {
  const system = settings.systemPrompt();
  return [
    ...(system ? [{ role: "system", content: system }] : []),
    ...turns.flatMap((turn) => [questionOf(turn), { role: "assistant", content: turn.answer }]),
    questionOf(last),
  ];
}

function questionOf(turn) {
  const images = turn.pictures.map((picture) => ({ type: "image_url", image_url: { url: picture.src } }));
  const texts = turn.question ? [{ type: "text", text: turn.question }] : [];
  return { role: "user", content: images.length ? [...images, ...texts] : turn.question };
}

/** Many templates refuse two questions in a row, so one that got no answer goes back to be sent again. */
function takeBack(turn) {
  if (turns.at(-1) !== turn) return; // a new chat has begun
  turns.pop().remove();
  pictures.putBack(turn.pictures);
  setDraft([turn.question, message.value].filter(Boolean).join("\n"));
}

function newChat() {
  running?.abort();
  for (const turn of turns) turn.remove();
  turns = [];
  showProblem(null);
  message.focus();
}

function setRunning(controller) {
  if (element("composer").contains(document.activeElement)) message.focus(); // the focused button is about to go
  running = controller;
  element("send").hidden = controller !== null;
  element("stop").hidden = controller === null;
}

function setDraft(text) {
  message.value = text;
  fitDraft();
}

function fitDraft() {
  keepingTheEndInView(() => {
    message.style.height = "auto";
    message.style.height = `${message.scrollHeight}px`;
  });
}

function explain(error) {
  if (error.field !== "messages" || !error.message.includes("max_model_len")) return error.message;
  // The server's remedies for a long prompt are for programs. Here the history is usually what has grown.
  return `${error.message.split(". ")[0]}. Shorten the message, or start a new chat.`;
}

function showProblem(error) {
  keepingTheEndInView(() => {
    element("problem").textContent = error ? explain(error) : "";
    element("problem").hidden = error === null;
  });
  settings.pointAt(error?.field);
}

function closeChat() {
  element("welcome").querySelector("h2").textContent = "This model does not chat";
  element("welcome").querySelector("p").textContent =
    "It gives embeddings, classes or scores. Ask it at /v1/embeddings, /classify, /v1/rerank or /pooling.";
  message.disabled = element("send").disabled = true;
}

async function showModel() {
  const key = settings.key();
  try {
    const model = await describeModel(key);
    element("model").textContent = `${model.id} · ${model.max_model_len.toLocaleString("en")}-token context`;
    element("model").title = model.id; // a narrow header cuts it
    document.title = `${model.id} · Tokenmill`;
    if (model.pooling_tasks) closeChat();
    if (model.max_images) pictures.accept(showProblem);
  } catch (error) {
    if (key === settings.key()) showProblem(error);
  }
}

element("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
message.addEventListener("keydown", (event) => {
  // While an input method composes, Enter chooses a character. Safari shows that only by the key code.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  if (running) {
    running.abort();
  } else if (settings.hasFocus()) {
    settings.show(false);
    message.focus();
  }
});
message.addEventListener("input", fitDraft);
element("stop").addEventListener("click", () => running?.abort());
element("new-chat").addEventListener("click", newChat);
settings.onNewKey(() => {
  showProblem(null);
  showModel();
});

showModel();
