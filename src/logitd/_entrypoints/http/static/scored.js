// A text that is being scored, and its tokens and words as tables.

import { WORDS, describeModel, send, tokenize } from "./api.js";
import { Result } from "./result.js";
import { clusterOf, tokensOf } from "./tokens.js";

// Each step's reply repeats the steps before it, so there are few of them.
const MOST_STEPS = 16;
const LEAST_STEP = 128;
// A remote engine may refuse these, and can score without them.
const OPTIONAL = ["measures", "add_bos"];

// Each column has the name and the meaning that `logitd score` gives it.
const TOKEN_COLUMNS = ["token", "token_id", "start", "logprob", "rank", "entropy", "variance"];
const WORD_MEASURES = ["logprob", "corrected_logprob", "surprisal", "entropy"];
const WORD_COLUMNS = ["word", "start", "end", "tokens", ...WORD_MEASURES];

/** Its `tokens` leave out the prefix token. */
export class ScoredText extends Result {
  isScoring = true;
  /** `{id, name}` of the token before the first, if the engine puts one there. */
  prefix = null;
  /** That token's text, if the text itself starts with it. */
  opening = "";
  /** A cluster for each word, once the whole text is scored, unless the engine is remote. */
  words = null;
  #wordRows = [];
  /** Of the prefix token and then `tokens`. */
  #ids = null;

  get isVisible() {
    return super.isVisible || this.isComplete;
  }

  get hasIds() {
    return Boolean(this.#ids);
  }

  get hasEntropy() {
    return "measures" in this.request.body;
  }

  get isComplete() {
    return this.progress === 1;
  }

  /** How many tokens the whole text has, if that is known. */
  get length() {
    return this.#ids && this.#ids.length - this.#skipped;
  }

  get #skipped() {
    return this.prefix ? 1 : 0;
  }

  idsBefore(index) {
    return this.#ids.slice(0, this.#skipped + index);
  }

  /** `{columns, rows}`, with a row for each token or word. */
  table(by) {
    if (by === "word") return { columns: ["position", ...WORD_COLUMNS], rows: this.#wordRows };
    const ids = this.#ids?.slice(this.#skipped);
    const row = (token, i) => ({ ...token, position: i, token: token.name, token_id: ids?.[i] });
    return { columns: ["position", ...TOKEN_COLUMNS], rows: this.tokens.map(row) };
  }

  /** A long text is scored as longer and longer prefixes. The cache computes each token once. */
  async score(signal, onStep) {
    const { prompt } = this.request.body;
    try {
      const ids = await tokenize(prompt, signal, { add_special_tokens: false });
      for (const length of await steps(ids?.length ?? 0, signal)) {
        await this.#extend(ids.slice(0, length), ids, signal);
        this.progress = length / ids.length;
        onStep();
      }
      // Only this reply's offsets are in the text as it was typed: the others were given ids.
      const offsets = (await this.#extend(prompt, ids, signal))?.slice(this.#skipped);
      this.tokens.forEach((token, i) => (token.start = offsets?.[i]));
      if (this.length !== this.tokens.length) this.#ids = null;
      await this.#scoreWords(signal);
      this.progress = 1;
    } finally {
      this.isScoring = false;
    }
  }

  /** Returns the offsets of all the tokens so far. */
  async #extend(prompt, ids, signal) {
    const reply = this.note(await this.#send(prompt, signal));
    const [choice] = reply.choices;
    const { prefix_token_id: id, prefix_token: name } = reply;
    const tokens = tokensOf(choice);
    this.prefix = id === undefined ? null : { id, name };
    const isAdded = ids && tokens.length > (Array.isArray(prompt) ? prompt : ids).length;
    this.#ids = isAdded && this.prefix ? [id, ...ids] : ids;
    this.opening = ids && !isAdded && this.prefix ? name : "";
    this.tokens = this.tokens.concat(tokens.slice(this.#skipped + this.tokens.length));
    return choice.logprobs?.text_offset;
  }

  async #send(prompt, signal) {
    try {
      return await send({ ...this.request, body: { ...this.request.body, prompt } }, signal);
    } catch (error) {
      const { [error.param]: refused, ...body } = this.request.body;
      if (!refused || !OPTIONAL.includes(error.param)) throw error;
      this.request = { ...this.request, body };
      return this.#send(prompt, signal);
    }
  }

  async #scoreWords(signal) {
    const { prompt: text, prefix_token } = this.request.body;
    try {
      const reply = await send({ route: WORDS, body: { text, prefix_token } }, signal);
      this.#wordRows = this.note(reply).words;
      this.words = this.#clustersOf(text, reply.words);
    } catch (error) {
      if (error.status !== 501) throw error;
    }
  }

  /** The words take the tokens in turn. Whitespace after the last is a cluster of its own. */
  #clustersOf(text, words) {
    const characters = [...text];
    const offset = (index) => (index ? this.tokens[index]?.start : [...this.opening].length);
    let taken = 0;
    const take = (count) => {
      const [from, to] = [taken, (taken += count)];
      const own = characters.slice(offset(from), offset(to)).join("");
      return clusterOf(this.tokens.slice(from, to), own);
    };
    const clusters = words
      .filter(({ tokens }) => tokens)
      .map(({ tokens, word, corrected_logprob: logprob }) => ({ ...take(tokens), word, logprob }));
    return taken < this.tokens.length ? [...clusters, take(this.tokens.length - taken)] : clusters;
  }
}

async function steps(total, signal) {
  // A text that does not fit after its prefix token goes whole, to be refused at once.
  if (total <= LEAST_STEP || total >= (await describeModel(signal)).max_model_len) return [];
  const step = Math.max(LEAST_STEP, Math.ceil(total / MOST_STEPS));
  return Array.from({ length: Math.ceil(total / step) - 1 }, (_, i) => (i + 1) * step);
}
