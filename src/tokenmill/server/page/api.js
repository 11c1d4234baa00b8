// The server's API. Addresses are relative, so that the page works under any prefix.

const UNREACHABLE = "The server cannot be reached. Check that it is running, then send again.";
const CUT_OFF = "The connection was lost during the reply. Check that the server is running, then send again.";

/** `field` is what the user should change, by its name in the request, or "key". */
export class ApiError extends Error {
  constructor(message, field = null) {
    super(message);
    this.field = field;
  }
}

export async function describeModel(key) {
  const response = await ask("v1/models", key);
  return (await response.json()).data[0];
}

/** Yields the reply's chunks, in the batches in which they arrive. */
export async function* streamChat(body, key, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await ask("v1/chat/completions", key, { method: "POST", body: JSON.stringify(streamed), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError(CUT_OFF);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    const events = lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim());
    const chunks = events.filter((event) => event !== "[DONE]").map((event) => JSON.parse(event));
    yield chunks.filter((chunk) => !chunk.error);
    const failure = chunks.find((chunk) => chunk.error);
    if (failure) throw new ApiError(failure.error.message);
    if (events.includes("[DONE]")) return;
  }
}

async function ask(address, key, options = {}) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and fetch takes each as a character.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const response = await fetch(address, { ...options, headers }).catch(() => null);
  if (response === null) throw new ApiError(UNREACHABLE);
  if (response.ok) return response;
  if (response.status === 401) {
    const cause = key ? "The server refused this API key. Correct it" : "This server needs an API key. Enter it";
    throw new ApiError(`${cause} in the settings.`, "key");
  }
  const error = (await response.json().catch(() => null))?.error; // a proxy's reply may not be JSON
  throw new ApiError(error?.message ?? `The server answered with status ${response.status}. Try again.`, error?.param);
}
