// The true odds of whole texts among those that a mask allows, and how often the mask draws each.
//
// Work is counted in tokens and not in seconds, so that a seed gives one table.

import { CHAT, Failure, LOGLIKELIHOOD, send } from "./api.js";
import { layoutsOf, oneLine, valueKey } from "./json.js";
import { Result } from "./result.js";
import { clusterOf, tokensOf } from "./tokens.js";

// `unexplored` leaves out texts that were found and not listed, so the list must have room for all.
export const SEARCH = { enumerate: true, n: 1000, max_nodes: 256 };
const FURTHER_NODES = 2048;
// What a search leaves unexplored, over what it found: too little to show, little enough for its
// shares to be used, and too much for more nodes to help.
const NEGLIGIBLE = 1e-5;
const USABLE = 0.01;
const HOPELESS = 100;
const TOKEN_BUDGET = 600;
const FIRST_DRAWS = 20;
const MOST_DRAWS = 100_000;
// A rare opening may lead to many texts, and only more draws reveal it.
const MOST_GROWTH = 10;
// A beam ranks by the true odds too, so it turns up likely texts that the mask never draws.
const BEAM = { use_beam_search: true, n: 32, length_penalty: 0 };
const SEARCH_LIMITS = ["max_nodes", "n", "beam_width"];
// From each of the search, the beam and the draws.
const MOST_CANDIDATES = 16;

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const textOf = (choice) => choice.text ?? choice.message.content ?? "";
const hasEnded = (choice) => choice.finish_reason !== "length";

function logSum(logs) {
  const greatest = Math.max(...logs);
  if (greatest === -Infinity) return greatest;
  return greatest + Math.log(sum(logs.map((log) => Math.exp(log - greatest))));
}

/** Whether the model had to draw end-of-sequence, which the text does not show. */
function hasEndToken(choice) {
  const tokens = tokensOf(choice);
  return choice.token_ids.length > tokens.length || clusterOf(tokens).text !== textOf(choice);
}

/** Draws with one history share their work, so they cost a token for each distinct prefix. */
function costOf(choices) {
  const prefixes = ({ token_ids: ids }) => ids.map((_, end) => ids.slice(0, end + 1).join());
  return Math.max(new Set(choices.flatMap(prefixes)).size, 1);
}

export class ComparedOdds extends Result {
  /** How many draws the mask has made. */
  draws = 0;
  /** `{logprob, unexplored}` of a search that weighed nearly all. `unexplored` is a share. */
  search = null;
  /** Whether the rows have their `share`, from that search or else as an estimate. */
  isWeighed = false;
  isComparing = true;
  /** `{text, count, share, isCut}` by what makes two texts the same. */
  #rows = new Map();

  /** `request` is the search. */
  constructor(values, request) {
    super(values, request);
    this.maxTokens = request.body.max_tokens;
    this.isJson = values.kind === "json_schema";
  }

  get isVisible() {
    return this.rows.length > 0;
  }

  get rows() {
    return [...this.#rows.values()].filter(({ count, share }) => count || share !== null);
  }

  async compare(seed, signal, onStep) {
    try {
      const found = await this.#search(signal);
      onStep();
      const drawn = await this.#draw(seed, signal, onStep);
      if (!this.search) await this.#estimate(found, drawn, signal);
    } finally {
      this.isComparing = false;
    }
  }

  #rowOf(choice) {
    const text = textOf(choice);
    const key = this.isJson ? valueKey(text) : text;
    if (!this.#rows.has(key)) {
      const shown = this.isJson ? oneLine(text) : text;
      this.#rows.set(key, { text: shown, count: 0, share: null, isCut: !hasEnded(choice) });
    }
    return this.#rows.get(key);
  }

  /** The log of each row's total among a search's choices. */
  #totalsOf(choices) {
    const rows = Map.groupBy(choices, (choice) => this.#rowOf(choice));
    return new Map([...rows].map(([row, own]) => [row, logSum(own.map((it) => it.logprob))]));
  }

  /** Gives each row its share of `logprobs`, and returns the log of their total. */
  #share(logprobs) {
    const total = logSum([...logprobs.values()]);
    for (const [row, logprob] of logprobs) row.share = Math.exp(logprob - total);
    this.isWeighed = true;
    return total;
  }

  /** The request with other settings in place of the search's, and with each choice's tokens. */
  #asking(settings) {
    const { route, body } = this.request;
    const { enumerate, max_nodes, ...plain } = body;
    const reported = { return_token_ids: true, logprobs: route === CHAT || 0 };
    return { route, body: { ...plain, ...settings, ...reported } };
  }

  /** Null where a remote engine cannot search, or the operator allows less of it. */
  async #trySearch(settings, signal) {
    try {
      return await this.ask(this.#asking(settings), signal);
    } catch (error) {
      if (error.status === 501 || SEARCH_LIMITS.includes(error.param)) return null;
      throw error;
    }
  }

  /** Returns the texts that it found, likeliest first. */
  async #search(signal) {
    let found = [];
    for (const max_nodes of [SEARCH.max_nodes, FURTHER_NODES]) {
      const reply = await this.#trySearch({ ...SEARCH, max_nodes }, signal);
      if (!reply) break;
      this.request = { ...this.request, body: { ...this.request.body, max_nodes } };
      found = reply.choices;
      const total = sum(found.map(({ probability }) => probability));
      const unexplored = (reply.unexplored ?? Infinity) / total;
      if (found.length === SEARCH.n || unexplored > HOPELESS) break;
      if (unexplored <= USABLE) {
        this.search = { logprob: this.#share(this.#totalsOf(found)), unexplored };
      }
      if (unexplored <= NEGLIGIBLE) break;
    }
    return found;
  }

  /** Draws more while they mostly repeat each other. Returns the last, the commonest first. */
  async #draw(seed, signal, onStep) {
    for (let n = FIRST_DRAWS; ;) {
      const { choices } = this.note(await send(this.#asking({ n, seed, aggregate: true }), signal));
      for (const row of this.#rows.values()) row.count = 0;
      for (const choice of choices) this.#rowOf(choice).count += choice.count;
      this.draws = n;
      onStep();
      const growth = Math.min(Math.floor(TOKEN_BUDGET / costOf(choices)), MOST_GROWTH);
      if (growth < 2 || n === MOST_DRAWS) return choices.sort((a, b) => b.count - a.count);
      n = Math.min(n * growth, MOST_DRAWS);
    }
  }

  /** Shares the odds among the texts that turned up in the search, a beam and the draws. */
  async #estimate(found, drawn, signal) {
    const beam = (await this.#trySearch(BEAM, signal))?.choices ?? [];
    const candidates = new Map();
    for (const choices of [beam.filter(hasEnded), drawn.filter(hasEnded), found]) {
      const groups = [...Map.groupBy(choices, (choice) => this.#rowOf(choice))];
      for (const [row, [choice]] of groups.slice(0, MOST_CANDIDATES)) {
        if (!candidates.has(row)) candidates.set(row, choice);
      }
    }
    if (!candidates.size) {
      const reason = `No valid text that turned up ends within ${this.maxTokens} tokens.`;
      throw new Failure("Nothing to compare", reason);
    }
    const logprobs = this.#totalsOf(found);
    // Both are lower bounds, over tokenisations that overlap.
    for (const [row, logprob] of await this.#weigh(candidates, drawn[0].prompt_token_ids, signal)) {
      logprobs.set(row, Math.max(logprob, logprobs.get(row) ?? -Infinity));
    }
    this.#share(logprobs);
  }

  /**
   * Each row's logprob. Its choice may have come in odd tokens or an odd layout of JSON, so its
   * text also counts as the tokenizer spells it, in each usual layout.
   */
  async #weigh(candidates, prompt, signal) {
    const ways = [...candidates].flatMap(([row, choice]) => {
      const texts = this.isJson ? layoutsOf(textOf(choice)) : [textOf(choice)];
      const spelled = texts.map((way) => ({ row, way, addsEnd: hasEndToken(choice) }));
      return [{ row, way: choice.token_ids, addsEnd: false }, ...spelled];
    });
    const byTokens = new Map([...candidates.keys()].map((row) => [row, new Map()]));
    const scorable = ways.filter(({ way }) => way.length);
    for (const [add_eos, group] of Map.groupBy(scorable, ({ addsEnd }) => addsEnd)) {
      const body = { prompt, continuations: group.map(({ way }) => way), add_eos };
      const { choices } = await this.ask({ route: LOGLIKELIHOOD, body }, signal);
      for (const { index, tokens, logprob } of choices) {
        byTokens.get(group[index].row).set(JSON.stringify(tokens), logprob);
      }
    }
    return [...byTokens].map(([row, logprobs]) => [row, logSum([...logprobs.values()])]);
  }
}
