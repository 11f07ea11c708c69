// The server's public routes. A request is `{route, body}`. Routes are relative, so the page also
// works under a proxy's path prefix.

import { acceptKey, currentKey, replaceKey } from "./key.js";

export const COMPLETIONS = "v1/completions";
export const CHAT = "v1/chat/completions";
export const LOGLIKELIHOOD = "v1/loglikelihood";
export const DECISIONS = "v1/decisions";
export const WORDS = "v1/words";
export const NO_ANSWER = "No answer";

/** The model behind the latest reply. The window hears `modelchange` when it is another. */
export const served = { name: null, fingerprint: null };
let listedFingerprint = null;

/** Something to tell the user. `param` names the field at fault, and `status` is the HTTP one. */
export class Failure extends Error {
  constructor(title, message, { param = null, status = null, mayPass = false } = {}) {
    super(message);
    /** `mayPass` says that the same request may succeed later. */
    Object.assign(this, { title, param, status, mayPass });
  }
}

function refusal({ code, message, param }, status = null) {
  const mayPass = [401, 408, 429, 502, 503, 504].includes(status);
  const title = `${status ?? ""} ${code ?? "error"}`.trim();
  return new Failure(title, message, { param, status, mayPass });
}

const lost = (title, message) => new Failure(title, message, { mayPass: true });
const cutShort = () => lost("Cut short", "The connection closed before the reply ended.");

function noteModel(name, fingerprint) {
  if (!name || (name === served.name && fingerprint === served.fingerprint)) return;
  Object.assign(served, { name, fingerprint });
  dispatchEvent(new Event("modelchange"));
}

function read(reply) {
  if (reply.error) throw refusal(reply.error);
  noteModel(reply.model, reply.system_fingerprint);
  return reply;
}

async function respond(request, signal) {
  const { route, body, asksForKey = true } = request;
  const key = currentKey();
  const headers = key === null ? {} : { Authorization: `Bearer ${key}` };
  if (body) headers["Content-Type"] = "application/json";
  const options = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(route, options).catch(() => {
    signal?.throwIfAborted();
    throw lost(NO_ANSWER, "The server cannot be reached. Is it still running?");
  });
  if (response.status !== 401) acceptKey(key);
  else if (asksForKey && (await replaceKey(key))) return respond(request, signal);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw refusal(reply?.error ?? { message: response.statusText }, response.status);
}

export async function send(request, signal) {
  const reply = await (await respond(request, signal)).json().catch(() => null);
  signal?.throwIfAborted();
  if (reply === null) throw cutShort();
  return read(reply);
}

/** Yields the chunks of the streamed reply. */
export async function* stream({ route, body }, signal) {
  const response = await respond({ route, body: { ...body, stream: true } }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    signal.throwIfAborted();
    if (done) throw cutShort();
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield read(JSON.parse(data));
    }
  }
}

export async function describeModel(signal, { asksForKey = true } = {}) {
  const [model] = (await send({ route: "v1/models", asksForKey }, signal)).data;
  // A remote engine's replies need not have the listed fingerprint, so only a change in it counts.
  const hasChanged = (listedFingerprint ?? model.system_fingerprint) !== model.system_fingerprint;
  if (served.name === null || hasChanged) noteModel(model.id, model.system_fingerprint);
  listedFingerprint = model.system_fingerprint;
  return model;
}

/** Null where the engine is a remote one that does not share its tokenizer. */
export async function tokenize(prompt, signal, fields = {}) {
  try {
    return (await send({ route: "tokenize", body: { prompt, ...fields } }, signal)).tokens;
  } catch (error) {
    if (error.status === 501) return null;
    throw error;
  }
}
