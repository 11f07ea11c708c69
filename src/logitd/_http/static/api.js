// The server's public routes. A request is `{route, body}`. Routes are relative, so the page also
// works under a proxy's path prefix.

import { askForKey, currentKey } from "./key.js";

export const COMPLETIONS = "v1/completions";
export const CHAT = "v1/chat/completions";
export const LOGLIKELIHOOD = "v1/loglikelihood";

/** Something to tell the user. `param` names the field at fault. */
export class Failure extends Error {
  constructor(title, message, param = null) {
    super(message);
    this.title = title;
    this.param = param;
  }
}

function refusal({ code, message, param }, status = "") {
  return new Failure(`${status} ${code ?? "error"}`.trim(), message, param);
}

async function respond({ route, body }, signal) {
  const key = currentKey();
  const headers = key === null ? {} : { Authorization: `Bearer ${key}` };
  if (body) headers["Content-Type"] = "application/json";
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(route, options).catch(() => {
    signal?.throwIfAborted();
    throw new Failure("No answer", "The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  if (response.status === 401 && (key !== currentKey() || (await askForKey()))) {
    return respond({ route, body }, signal);
  }
  const reply = await response.json().catch(() => null);
  throw refusal(reply?.error ?? { message: response.statusText }, response.status);
}

export async function send(request, signal) {
  return (await respond(request, signal)).json();
}

/** Yields the chunks of the streamed reply. */
export async function* stream({ route, body }, signal) {
  const response = await respond({ route, body: { ...body, stream: true } }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw new Failure("Cut short", "The connection closed before the reply ended.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw refusal(chunk.error);
      yield chunk;
    }
  }
}
