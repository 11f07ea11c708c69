// The odds of whole texts under a mask, and under the model among the texts that the mask allows.
//
// Work is counted in tokens and not in seconds, so that a seed gives one table.

import { CHAT, Failure, LOGLIKELIHOOD, send } from "./api.js";
import { Result } from "./result.js";

export const MOST_ROWS = 8;
// `unexplored` leaves out texts that were found and not listed, so the list must have room for all.
export const SEARCH = { enumerate: true, n: 1000, max_nodes: 256 };
/** The most that a search may leave unexplored, beside what it found, for its shares to be used. */
const MOST_UNEXPLORED = 0.01;
const TOKEN_BUDGET = 600;
const FIRST_DRAWS = 10;
const MOST_DRAWS = 100_000;
// A rare opening may lead to many texts, and only more draws reveal it.
const MOST_GROWTH = 10;

const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const textOf = (choice) => choice.text ?? choice.message.content ?? "";
const isCut = (choice) => choice.finish_reason === "length";
/** The draws are asked for processed logprobs, so this is the chance of these tokens under the mask. */
const maskedLogprob = (choice) => sum(choice.token_logprobs ?? choice.logprobs.token_logprobs);

/** Each text's share of the choices' weights, which are given as logs. */
function sharesOf(choices, logWeightOf) {
  const logs = choices.map(logWeightOf);
  const greatest = Math.max(...logs);
  const weights = logs.map((log) => Math.exp(log - greatest));
  const [shares, total] = [new Map(), sum(weights)];
  for (const [index, text] of choices.map(textOf).entries()) {
    shares.set(text, (shares.get(text) ?? 0) + weights[index] / total);
  }
  return shares;
}

/** Draws with one history share their work, so they cost a token for each distinct prefix. */
function costOf(choices) {
  const prefixes = ({ token_ids: ids }) => ids.map((_, end) => ids.slice(0, end + 1).join());
  return Math.max(new Set(choices.flatMap(prefixes)).size, 1);
}

export class ComparedOdds extends Result {
  /** `{count, texts, cut}`: how many draws and distinct texts, and those that `max_tokens` cut. */
  draws = null;
  /** Each text's share, under the mask and under the model. */
  masked = null;
  exact = null;
  /** `{total, unexplored, proven}` of a search that weighed nearly all. `unexplored` is a share. */
  search = null;
  /** Otherwise the shares are among a few texts, and this is their chance under the mask. */
  listedMass = null;
  isComparing = true;

  /** `request` is the search. */
  constructor(values, request) {
    super(values, request);
    this.maxTokens = request.body.max_tokens;
  }

  get isVisible() {
    return Boolean(this.draws);
  }

  async compare(seed, signal, onStep) {
    try {
      const drawn = await this.#draw(seed, signal, onStep);
      // If the draws alone took more tokens than the search may, it cannot finish.
      if (costOf(drawn) <= SEARCH.max_nodes) await this.#search(signal);
      if (!this.search) await this.#weighLikeliest(drawn, signal);
    } finally {
      this.isComparing = false;
    }
  }

  /** Takes more draws for as long as they mostly repeat each other. Returns the last choices. */
  async #draw(seed, signal, onStep) {
    const { route, body } = this.request;
    const { enumerate, max_nodes, ...plain } = body;
    const reported = {
      return_token_ids: true,
      logprobs: route === CHAT || 0,
      logprobs_mode: "processed",
    };
    for (let n = FIRST_DRAWS; ;) {
      const request = { route, body: { ...plain, n, seed, aggregate: true, ...reported } };
      const { choices } = this.note(await send(request, signal));
      this.masked = sharesOf(choices, ({ count }) => Math.log(count));
      const cut = new Set(choices.filter(isCut).map(textOf));
      this.draws = { count: n, texts: this.masked.size, cut };
      onStep();
      const growth = Math.min(Math.floor(TOKEN_BUDGET / costOf(choices)), MOST_GROWTH);
      if (growth < 2 || n === MOST_DRAWS) return choices;
      n = Math.min(n * growth, MOST_DRAWS);
    }
  }

  async #search(signal) {
    const reply = await this.ask(this.request, signal).catch((error) => {
      // A remote engine cannot search, and an operator may allow fewer nodes.
      if (error.status !== 501 && error.param !== "max_nodes") throw error;
    });
    if (!reply || reply.choices.length === SEARCH.n) return;
    const total = sum(reply.choices.map(({ probability }) => probability));
    const unexplored = (reply.unexplored ?? Infinity) / total;
    if (!(unexplored <= MOST_UNEXPLORED)) return;
    this.exact = sharesOf(reply.choices, ({ logprob }) => logprob);
    this.search = { total, unexplored, proven: reply.proven };
  }

  /**
   * Over so many texts, the few draws or particles that fit the budget give shares that are mostly
   * noise. But the odds of a few texts against each other can be had exactly, on both sides.
   */
  async #weighLikeliest(drawn, signal) {
    const whole = drawn.filter((choice) => !isCut(choice));
    const ranked = [...sharesOf(whole, maskedLogprob)].sort((a, b) => b[1] - a[1]);
    const texts = ranked.slice(0, MOST_ROWS).map(([text]) => text);
    if (texts.length < 2) {
      const ended = `fewer than two of those drawn ended within ${this.maxTokens} tokens`;
      throw new Failure(
        "Nothing to compare",
        `The valid texts cannot all be weighed, and ${ended}.`,
      );
    }
    const listed = whole.filter((choice) => texts.includes(textOf(choice)));
    const continuations = listed.map((choice) => choice.token_ids);
    const body = { prompt: listed[0].prompt_token_ids, continuations };
    const request = { route: LOGLIKELIHOOD, body };
    const { choices } = await this.ask(request, signal);
    this.request = request;
    this.masked = sharesOf(listed, maskedLogprob);
    this.exact = sharesOf(listed, (_, index) => choices[index].logprob);
    this.listedMass = sum(listed.map(maskedLogprob).map(Math.exp));
  }
}
