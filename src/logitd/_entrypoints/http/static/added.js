// The tokens that the user adds to a table, to see them wherever they rank. They stay as the
// selection moves.

import { Failure, LOGLIKELIHOOD, tokenize } from "./api.js";
import { element, say } from "./dom.js";
import { percent, spelled, tokenName, unspelled } from "./format.js";
import { Lookup } from "./result.js";

const scoring = (prompt, continuations) => ({
  route: LOGLIKELIHOOD,
  body: { prompt, continuations },
});

export class AddedTokens {
  /** Ids by name, which hold for the model with `#fingerprint`. */
  #ids = new Map();
  #fingerprint = null;
  #logprobs;
  #onChange;
  #place = null;
  #field = element("input", { required: "", spellcheck: "false", autocapitalize: "off" });
  #status = element("small", { role: "status" });
  node = element(
    "form",
    { class: "add", autocomplete: "off" },
    element("label", {}, "Add a token", this.#field),
    element("button", {}, "Add"),
    this.#status,
  );

  constructor(onChange) {
    this.#onChange = onChange;
    this.#logprobs = new Lookup(onChange);
    this.node.addEventListener("submit", async (event) => {
      event.preventDefault();
      const text = unspelled(this.#field.value);
      say(this.#status, ...(await this.#add(text).catch((error) => [error.message])));
      onChange();
    });
  }

  /**
   * Moves to the token at `index`. Returns `{ids, logprobs, error, retry}`: the first two are maps
   * by name, and `logprobs` is undefined until they come.
   */
  at(result, index) {
    if (this.#place?.token !== result.tokens[index]) this.#status.textContent = "";
    this.#place = { result, index, token: result.tokens[index] };
    this.node.hidden = !result.hasIds;
    if (result.model?.fingerprint !== this.#fingerprint) this.#ids = new Map();
    this.#fingerprint = result.model?.fingerprint;
    const ids = result.hasIds ? this.#ids : new Map();
    if (!ids.size) return { ids, logprobs: new Map() };

    const { value, error } = this.#logprobs.of([this.#place.token, ids], async (signal) => {
      const request = scoring(
        result.idsBefore(index),
        [...ids.values()].map((id) => [id]),
      );
      const { choices } = await result.ask(request, signal);
      return new Map(choices.map((choice) => [choice.tokens[0], choice.logprob]));
    });
    return { ids, logprobs: value, error, retry: () => this.#logprobs.forget() };
  }

  remove(name) {
    this.#ids = new Map([...this.#ids].filter(([other]) => other !== name));
    say(this.#status, "Removed ", tokenName(name), ".");
    this.#field.focus();
    this.#onChange();
  }

  /** Adds the first token of `text`, and returns what to tell the user. */
  async #add(text) {
    const { result, index } = this.#place;
    // Scoring gives names and tokenising gives ids. Some tokenizers put a space before a text, so
    // its first token is also sought after a line break.
    const plain = { add_special_tokens: false };
    const found = await Promise.all(
      [text, `\n${text}`].map((it) => tokenize(it, undefined, plain)),
    );
    const ids = [...new Set(found.flatMap((ids) => ids?.slice(0, 4) ?? []))];
    const request = scoring(result.idsBefore(index), [text, ...ids.map((id) => [id])]);
    const [{ tokens: names, logprob }, ...singles] = (await result.ask(request)).choices;
    const id = ids[singles.findIndex(({ tokens }) => tokens[0] === names[0])];
    if (id === undefined) throw new Failure("No token", `${spelled(text)} starts no token.`);

    this.#ids = new Map(this.#ids).set(names[0], id);
    this.#field.value = "";
    const chance = percent(Math.exp(logprob));
    if (names.length === 1) return ["Added ", tokenName(names[0]), `, at ${chance}.`];
    return [
      `That is ${names.length} tokens,`,
      ...names.flatMap((name) => [" ", tokenName(name)]),
      `, at ${chance} together. The first is in the table.`,
    ];
  }
}
