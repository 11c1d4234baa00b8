// The pictures that wait to be sent with the next message. Each is an img element, whose address holds its file.

import { keepingTheEndInView } from "./transcript.js";

const tray = document.getElementById("attached");
const button = document.getElementById("attach");
const chooser = document.getElementById("files");
const message = document.getElementById("message");

let report = null; // shows a problem; null until the model is known to take pictures
let loading = null; // files are read one after another, so that they keep their order

export function accept(showProblem) {
  report = showProblem;
  button.hidden = false;
}

export const areAttached = () => tray.childElementCount > 0;
export const areLoading = () => loading !== null;
export const loaded = () => loading;

export function detach() {
  const pictures = [...tray.querySelectorAll("img")];
  tray.replaceChildren();
  return pictures;
}

export function putBack(pictures) {
  tray.prepend(...pictures.map(removable));
}

function removable(picture) {
  const holder = document.createElement("button");
  holder.title = holder.ariaLabel = `Remove ${picture.alt}`;
  holder.append(picture);
  holder.addEventListener("click", () => {
    holder.remove();
    message.focus();
  });
  return holder;
}

function attach(files) {
  for (const file of files) {
    const reading = Promise.resolve(loading)
      .then(() => read(file))
      .then((picture) => keepingTheEndInView(() => tray.append(removable(picture))))
      .catch(() => report(new Error(`${file.name} cannot be read as a picture. Choose a JPEG, PNG, WebP or GIF.`)))
      .finally(() => {
        if (loading === reading) loading = null;
      });
    loading = reading;
  }
  message.focus();
}

async function read(file) {
  if (!file.type.startsWith("image/")) throw new TypeError(file.type);
  const picture = new Image();
  picture.alt = file.name;
  picture.src = await new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(file);
  });
  await picture.decode();
  return picture;
}

button.addEventListener("click", () => chooser.click());
chooser.addEventListener("change", () => {
  attach([...chooser.files]);
  chooser.value = ""; // so that the same file can be chosen again
});
document.addEventListener("paste", (event) => {
  // A word processor offers a picture of copied text beside the text itself.
  const { files, types } = event.clipboardData;
  if (!report || !files.length || types.includes("text/rtf")) return;
  event.preventDefault();
  attach([...files]);
});
document.addEventListener("dragover", (event) => {
  if (report && event.dataTransfer.types.includes("Files")) event.preventDefault();
});
document.addEventListener("drop", (event) => {
  if (!report || !event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
});
