// A text that is being scored, and its tokens and words as tables.

import { describeModel, send, tokenize } from "./api.js";
import { Result } from "./result.js";
import { clusterOf, tokensOf, totalOf } from "./tokens.js";
import { wordClusters, wordsOf } from "./words.js";

// Each step's reply repeats the steps before it, so there are few of them.
const MOST_STEPS = 16;
const LEAST_STEP = 128;

// Each column has the name and the meaning that `logitd score` gives it.
const TOKEN_COLUMNS = {
  position: (_, position) => position,
  token: ({ name }) => name,
  token_id: ({ id }) => id,
  start: ({ start }) => start,
  logprob: ({ logprob }) => logprob,
  rank: ({ rank }) => rank,
  entropy: ({ entropy }) => entropy,
  variance: ({ variance }) => variance,
};
const WORD_COLUMNS = {
  position: (_, position) => position,
  word: ({ word }) => word,
  start: ({ start }) => start,
  end: ({ end }) => end,
  tokens: ({ tokens }) => tokens.length,
  logprob: ({ tokens }) => (tokens.length ? totalOf(tokens) : null),
  entropy: ({ tokens }) => tokens[0]?.entropy,
};

export class ScoredText extends Result {
  ids = null;
  isScoring = true;
  /** A cluster for each word, once the whole text is scored, if the engine gives offsets. */
  words = null;
  /** The id that the request's `prefix_token` puts before the text's own. */
  #prefixId = null;
  /** The tokens, less one that was put before the text. */
  #own = [];

  get hasIds() {
    return Boolean(this.ids);
  }

  get hasEntropy() {
    return "measures" in this.request.body;
  }

  get isComplete() {
    return this.progress === 1;
  }

  idsBefore(index) {
    return this.ids.slice(0, index);
  }

  /** `{columns, rows}`, with a row for each token or word. */
  table(by) {
    if (by === "token") return { columns: TOKEN_COLUMNS, rows: this.#own };
    return { columns: WORD_COLUMNS, rows: wordsOf(this.request.body.prompt, this.#own) };
  }

  /** A long text is scored as longer and longer prefixes. The cache computes each token once. */
  async score(signal, onStep) {
    const { prompt, prefix_token: prefix } = this.request.body;
    try {
      const ids = await tokenize(prompt, signal, prefix ? { add_special_tokens: false } : {});
      for (const length of await steps(ids?.length ?? 0, signal)) {
        await this.#extend(ids.slice(0, length), ids, signal);
        this.progress = length / ids.length;
        onStep();
      }
      const offsets = await this.#extend(prompt, ids, signal);
      this.progress = 1;
      if (this.ids?.length !== this.tokens.length) this.ids = null;
      this.#place(offsets);
    } finally {
      this.isScoring = false;
    }
  }

  /** Returns the offsets of all the tokens so far. */
  async #extend(prompt, ids, signal) {
    const reply = this.note(await this.#send(prompt, signal));
    const [choice] = reply.choices;
    this.tokens = this.tokens.concat(tokensOf(choice).slice(this.tokens.length));
    this.#prefixId = reply.prefix_token_id ?? null;
    const isAdded = ids && this.tokens.length > (Array.isArray(prompt) ? prompt : ids).length;
    this.ids = isAdded && this.#prefixId !== null ? [this.#prefixId, ...ids] : ids;
    return choice.logprobs?.text_offset;
  }

  async #send(prompt, signal) {
    try {
      return await send({ ...this.request, body: { ...this.request.body, prompt } }, signal);
    } catch (error) {
      const { measures, ...body } = this.request.body;
      if (!measures || error.param !== "measures") throw error;
      // A remote engine may have none to give.
      this.request = { ...this.request, body };
      return this.#send(prompt, signal);
    }
  }

  /** Only the last reply's offsets are in the text as it was typed: the others were given ids. */
  #place(offsets) {
    const { tokens, ids } = this;
    tokens.forEach((token, i) => Object.assign(token, { id: ids?.[i], start: offsets?.[i] }));
    // A BOS that the tokenizer adds has no width. Nor has a character's first byte.
    const hasBos = offsets?.[1] === 0 && !tokens[0].name.startsWith("bytes:");
    const added = tokens.slice(0, this.#prefixId !== null || hasBos ? 1 : 0);
    this.#own = tokens.slice(added.length);
    if (!offsets) return;
    // The text may itself start with the prefix token.
    const from = added.length ? offsets[1] : 0;
    const words = wordClusters(this.request.body.prompt, this.#own, from);
    this.words = [...added.map((token) => clusterOf([token])), ...words];
  }
}

async function steps(total, signal) {
  // A text that does not fit goes whole, to be refused at once.
  if (total <= LEAST_STEP || total > (await describeModel(signal)).max_model_len) return [];
  const step = Math.max(LEAST_STEP, Math.ceil(total / MOST_STEPS));
  return Array.from({ length: Math.ceil(total / step) - 1 }, (_, i) => (i + 1) * step);
}
