// What a panel shows. A run makes one, and whatever arrives later is written to the result that
// asked for it, which may no longer be on show.

import { Failure, send } from "./api.js";

export class Result {
  tokens = [];
  /** The selected token's index, or -1. */
  selected = -1;
  /** The server's warnings and the page's own, as text. */
  warnings = new Set();
  /** `{name, fingerprint}`, once the server has answered. */
  model = null;
  /** The share of the work that is done, where that is known. */
  progress = 0;

  /** `values` are those of the form that made `request`. */
  constructor(values, request) {
    this.values = values;
    this.request = request;
  }

  get isVisible() {
    return this.tokens.length > 0;
  }

  /** Takes the model and the warnings of a reply, or of a chunk of one. */
  note(reply) {
    this.#checkModel(reply);
    for (const { message } of reply.warnings ?? []) this.warnings.add(message);
    return reply;
  }

  /** Sends a further question about this result. */
  async ask(request, signal) {
    return this.#checkModel(await send(request, signal));
  }

  /** Another model's figures, and its ids, would mean nothing here. */
  #checkModel(reply) {
    if (!reply.model) return reply;
    this.model ??= { name: reply.model, fingerprint: reply.system_fingerprint };
    if (reply.system_fingerprint === this.model.fingerprint) return reply;
    throw new Failure("Another model", "The server’s model has changed. Run the form again.");
  }
}

/** Figures that are fetched only when shown. Asking for others cancels those still on their way. */
export class Lookup {
  #key = [];
  #state = {};
  #running = new AbortController();
  #onSettled;

  constructor(onSettled) {
    this.#onSettled = onSettled;
  }

  /** `{value}` or `{error}` once `fetch(signal)` has settled for the items of `key`; else `{}`. */
  of(key, fetch) {
    const isKnown = key.length === this.#key.length && key.every((it, i) => it === this.#key[i]);
    if (isKnown) return this.#state;
    this.forget();
    this.#key = key;
    const [state, { signal }] = [this.#state, this.#running];
    fetch(signal)
      .then(
        (value) => (state.value = value),
        (error) => (state.error = error),
      )
      .then(() => signal.aborted || this.#onSettled());
    return state;
  }

  forget() {
    this.#running.abort();
    [this.#key, this.#state, this.#running] = [[], {}, new AbortController()];
  }
}
