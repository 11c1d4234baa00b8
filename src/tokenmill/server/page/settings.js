// The settings panel. Its values, the key among them, last as long as the tab.

const STORED_AS = `tokenmill ${location.pathname}`; // a proxy may put several servers on one origin
const form = document.getElementById("settings");
const toggle = document.getElementById("toggle-settings");
const fields = new Map([...form.querySelectorAll("[name]")].map((field) => [field.name, field]));

export const key = () => fields.get("key").value.trim();
export const systemPrompt = () => fields.get("system").value.trim();

export function sampling() {
  const given = [...fields.values()].filter((field) => field.type === "number" && field.value !== "");
  return Object.fromEntries(given.map((field) => [field.name, field.valueAsNumber]));
}

/** Shows the user the first value that is out of range, if there is one. */
export function areValid() {
  if (!form.checkValidity()) show(true);
  return form.reportValidity();
}

/** Does nothing for a name that is not a setting's. */
export function pointAt(name) {
  if (!fields.has(name)) return;
  show(true);
  fields.get(name).focus();
}

export function show(isShown) {
  form.hidden = !isShown;
  toggle.setAttribute("aria-expanded", isShown);
}

export const hasFocus = () => form.contains(document.activeElement);
export const onNewKey = (listener) => fields.get("key").addEventListener("change", listener);

toggle.addEventListener("click", () => (form.hidden ? pointAt("system") : show(false)));

try {
  const stored = JSON.parse(sessionStorage.getItem(STORED_AS)) ?? {};
  for (const [name, field] of fields) field.value = stored[name] ?? "";
  form.addEventListener("input", () => {
    sessionStorage.setItem(STORED_AS, JSON.stringify(Object.fromEntries(new FormData(form))));
  });
} catch {
  // The browser forbids storage, so the settings last until the page is loaded again.
}
