// A generated reply, for the Sample and Steer views.
//
// A reply has one kind of logprob, so it takes two requests: one for the raw figures, and a twin
// with the same seed, which draws the same tokens from the cache, for the processed ones.

import { CHAT, COMPLETIONS, describeModel, send, stream, tokenize } from "./api.js";
import { numbers, randomSeed } from "./form.js";
import { gap } from "./inspector.js";
import { Result } from "./result.js";
import { ALTERNATIVES, tokensOf } from "./tokens.js";

/** What the server allows a chat reply that states no length. A completion would get only 16. */
const LONGEST_REPLY = 4096;
const ENDINGS = {
  stop: "finished",
  length: "cut at max_tokens",
  content_filter: "cut by the content filter",
};

/** The form's named numbers, with a seed even if it has none, so that they can be sent again. */
export function settingsOf(values, ...names) {
  return { ...numbers(values, ...names), seed: numbers(values, "seed").seed ?? randomSeed() };
}

/** `prompt` is text or, if it is no chat message, token ids. */
export function promptRequest(prompt, chat, fields) {
  if (!chat) return { route: COMPLETIONS, body: { prompt, ...fields } };
  return { route: CHAT, body: { messages: [{ role: "user", content: prompt }], ...fields } };
}

/** With no `max_tokens`, a completion may run as long as a chat reply. */
export async function generationRequest(prompt, chat, settings) {
  const length = !chat && !("max_tokens" in settings) && { max_tokens: await roomAfter(prompt) };
  const reported = { return_token_ids: true, [chat ? "top_logprobs" : "logprobs"]: ALTERNATIVES };
  return promptRequest(prompt, chat, { ...settings, ...length, ...reported });
}

async function roomAfter(prompt) {
  const ids = Array.isArray(prompt) ? prompt : await tokenize(prompt);
  // An empty prompt gets a token. Without a tokenizer, assume one for each byte, and BOS.
  const used = ids ? Math.max(ids.length, 1) : new Blob([prompt]).size + 1;
  const context = (await describeModel()).max_model_len ?? Infinity;
  return Math.max(Math.min(LONGEST_REPLY, context + 1 - used), 1);
}

/** The distribution that a token was drawn from, in the form of a token, if it is known. */
export const processedOf = ({ source, step }) => source.twins[step];

/** Each token has the reply that drew it as its `source`, and its `step` in that reply. */
export class Reply extends Result {
  promptIds = null;
  ids = [];
  finishReason = null;
  /** How it ended, in words. */
  ending = null;
  twins = [];
  /** A sampler program's `{log, result}`. */
  program = null;
  /** Why `twins` has no more: undefined while they may come, then an error or null. */
  #shortfall = undefined;
  #panel;
  #lifetime;
  /** How many tokens it keeps from an earlier reply. */
  #kept = 0;
  #characters = 0;
  #offsets = [];

  constructor(panel, values, request) {
    super(values, request);
    this.#panel = panel;
    this.#lifetime = panel.lifetime;
    /** The text that it goes on from. A chat reply stands alone. */
    this.opening = values.chat ? "" : values.prompt;
    if (/[ \t]$/.test(this.opening)) {
      this.warnings.add(
        "The prompt ends in a space. Most tokens begin with their own, so the model has to go on " +
          "in an unusual way. Remove it unless you mean it.",
      );
    }
  }

  get isVisible() {
    return super.isVisible || Boolean(this.finishReason);
  }

  get hasIds() {
    return Boolean(this.promptIds);
  }

  get isExplaining() {
    return this.#shortfall === undefined;
  }

  idsBefore(index) {
    return [...this.promptIds, ...this.ids.slice(0, index)];
  }

  /** Starts from the first `index` tokens of `earlier`, and then `token`, which has `id`. */
  branchFrom(earlier, index, token, id) {
    this.tokens = [...earlier.tokens.slice(0, index), token];
    this.ids = [...earlier.ids.slice(0, index), id];
    this.#kept = this.tokens.length;
    this.selected = index;
    this.promptIds = earlier.promptIds;
    this.model = earlier.model;
    this.warnings = new Set(earlier.warnings);
  }

  /**
   * Draws tokens until the reply ends or `signal` stops it, and then explains those it has.
   * `onAccepted()` is called when the server first answers.
   */
  async generate(signal, onAccepted = () => {}) {
    let isAccepted = false;
    try {
      for await (const chunk of this.#chunks(signal)) {
        this.#take(this.note(chunk));
        if (!isAccepted) onAccepted();
        isAccepted = true;
        this.#panel.drawSoon();
      }
    } catch (error) {
      if (!signal.aborted) {
        this.ending = "cut short";
        this.#shortfall = { message: "The reply failed before it ended.", mayPass: true };
        throw error;
      }
    }
    this.ending = ENDINGS[this.finishReason] ?? this.finishReason ?? "stopped";
    if (isAccepted) await this.#explain();
  }

  /** Why a token that this reply drew has no processed figures, for the inspector. */
  gapAt({ step }) {
    if (this.twins[step] || this.isExplaining) return null;
    const error = this.#shortfall ?? { message: this.#whyUnmatched(step) };
    const retry = () => this.#panel.wait(() => this.#explain());
    return gap("The distribution that this token was drawn from is missing.", error, retry);
  }

  #whyUnmatched(step) {
    if (step === this.twins.length && this.#endsChat && this.#hasProgram) {
      return "A chat reply does not report it for the end token.";
    }
    return "Asked again with the same seed, the server drew other tokens.";
  }

  get #hasProgram() {
    return "sampler_wasm" in this.request.body;
  }

  get #endsChat() {
    return this.request.route === CHAT && this.tokens.at(-1)?.isEnd;
  }

  async *#chunks(signal) {
    try {
      // A program may go back over its text, which a stream would have sent already.
      yield* this.#hasProgram ? [send(this.request, signal)] : stream(this.request, signal);
    } catch (error) {
      const { return_token_ids: wantsIds, ...body } = this.request.body;
      if (!wantsIds || error.param !== "return_token_ids") throw error;
      // A remote engine may have no ids to give. Only picks, counts and added tokens need them.
      this.request = { ...this.request, body };
      yield* this.#chunks(signal);
    }
  }

  #take({ choices: [choice], sampler_logs: log, sampler_result: result }) {
    if (this.#hasProgram) this.program = { log, result };
    if (!choice) return;
    this.promptIds ??= choice.prompt_token_ids;
    this.ids.push(...(choice.token_ids ?? []));
    for (const token of tokensOf(choice)) this.#append(token);
    this.#characters += [...(choice.text ?? "")].length;
    this.#offsets.push(...(choice.logprobs?.text_offset ?? []));
    this.finishReason ??= choice.finish_reason;
    // The end token is the one that adds nothing to a completion's text.
    const addsNothing = this.#offsets.at(-1) - this.#offsets[0] === this.#characters;
    if (choice.finish_reason === "stop" && addsNothing) {
      this.tokens.push({ ...this.tokens.pop(), isEnd: true });
    }
  }

  #append(token) {
    this.tokens.push({ ...token, source: this, step: this.tokens.length - this.#kept });
  }

  /** Neither Stop nor a pick cancels this: what was drawn is still on show. */
  async #explain() {
    this.#shortfall = undefined;
    this.#panel.draw();
    try {
      await this.#scoreChatEnd();
      if (this.tokens.length > this.#kept) await this.compare(this.#lifetime);
      this.#shortfall = null;
    } catch (error) {
      this.#shortfall = error;
    }
  }

  /** Chat gives the end token's id, and no entry for it. */
  async #scoreChatEnd() {
    if (this.finishReason !== "stop" || this.ids.length !== this.tokens.length + 1) return;
    const prompt = this.idsBefore(this.ids.length);
    const body = { prompt, echo: true, max_tokens: 0, logprobs: ALTERNATIVES };
    const { choices } = await this.ask({ route: COMPLETIONS, body }, this.#lifetime);
    this.#append({ ...tokensOf(choices[0]).at(-1), isEnd: true });
  }

  /** Sends the twin. */
  async compare(signal) {
    const drawn = this.tokens.slice(this.#kept);
    const body = { ...this.request.body, logprobs_mode: "processed" };
    // A program sees both fields, and might act otherwise.
    if (!this.#hasProgram) {
      body.max_tokens = drawn.length;
      if (this.#endsChat) body.ignore_eos = true;
    }
    const { choices } = await this.ask({ ...this.request, body }, signal);
    const twins = tokensOf(choices[0]);
    // Only the cpu backend promises the same draws.
    const differs = twins.findIndex((twin, step) => twin.name !== drawn[step]?.name);
    this.twins = differs < 0 ? twins : twins.slice(0, differs);
  }
}
