// The Score view's first panel: a text's surprisal.

import { COMPLETIONS, describeModel, send, tokenize } from "./api.js";
import { counted, surprisal, whole } from "./format.js";
import { Inspector, favourite, standing } from "./inspector.js";
import { Panel } from "./panel.js";
import { Result } from "./result.js";
import { ALTERNATIVES, likeliest, tokensOf } from "./tokens.js";

// Each step's reply repeats the steps before it, so there are few of them.
const MOST_STEPS = 16;
const LEAST_STEP = 128;

class ScoredText extends Result {
  ids = null;
  isScoring = true;

  get hasIds() {
    return Boolean(this.ids);
  }

  get isComplete() {
    return this.progress === 1;
  }

  idsBefore(index) {
    return this.ids.slice(0, index);
  }

  /** A long text is scored as longer and longer prefixes. The cache computes each token once. */
  async score(signal) {
    try {
      this.ids = await tokenize(this.request.body.prompt, signal);
      for (const length of await this.#steps(signal)) {
        await this.#extend(this.idsBefore(length), signal);
        this.progress = length / this.ids.length;
        panel.draw();
      }
      await this.#extend(this.request.body.prompt, signal);
      this.progress = 1;
      if (this.ids?.length !== this.tokens.length) this.ids = null;
    } finally {
      this.isScoring = false;
    }
  }

  async #steps(signal) {
    const total = this.ids?.length ?? 0;
    // A text that does not fit goes whole, to be refused at once.
    if (total <= LEAST_STEP || total > (await describeModel(signal)).max_model_len) return [];
    const step = Math.max(LEAST_STEP, Math.ceil(total / MOST_STEPS));
    return Array.from({ length: Math.ceil(total / step) - 1 }, (_, i) => (i + 1) * step);
  }

  async #extend(prompt, signal) {
    const body = { ...this.request.body, prompt };
    const { choices } = this.note(await send({ ...this.request, body }, signal));
    this.tokens = this.tokens.concat(tokensOf(choices[0]).slice(this.tokens.length));
  }
}

const inspector = new Inspector("Scored tokens", () => panel.draw());

export const panel = new Panel("scoring", {
  nodes: inspector.nodes,
  request({ prompt }) {
    const body = { prompt, echo: true, max_tokens: 0, logprobs: ALTERNATIVES };
    return { route: COMPLETIONS, body };
  },
  async start(values, request, signal) {
    const text = new ScoredText(values, request);
    panel.show(text);
    try {
      await text.score(signal);
    } finally {
      if (text.selected < 0) text.selected = mostTelling(text.tokens);
    }
  },
  draw(text) {
    inspector.draw(text, { summary: summary(text), isGrowing: text.isScoring }, describe);
  },
});

function summary({ tokens, ids, isScoring, isComplete }) {
  const part = `${whole(tokens.length)} of ${whole(ids?.length ?? 0)} tokens`;
  if (isScoring) return part;
  const scored = tokens.filter((token) => token.logprob !== null);
  if (!scored.length) return "No token to score";
  const total = scored.reduce((sum, token) => sum + token.logprob, 0);
  return [
    isComplete ? `${counted(scored.length, "token")} scored` : `Stopped after ${part}`,
    `logprob ${total.toFixed(2)}`,
    `perplexity ${Math.exp(-total / scored.length).toFixed(2)}`,
  ].join(" · ");
}

/** Where the text falls furthest below the model's first choice. */
function mostTelling(tokens) {
  const gaps = tokens.map((token) => (token.top.get(likeliest(token)) ?? 0) - (token.logprob ?? 0));
  return gaps.reduce((widest, gap, index) => (gap > gaps[widest] ? index : widest), 0);
}

function describe(token, index, logprobOf) {
  const why = [...standing(token), `That is ${surprisal(token.logprob)} of surprisal.`];
  if (likeliest(token) !== token.name) why.push(" The model expected ", ...favourite(token), ".");
  const logprobs = {
    heading: "logprob",
    kind: "number",
    cell: (name) => logprobOf(name).toFixed?.(3),
    rest: () => "",
  };
  const hint = "The arrow keys move through the text. ␣ is a space.";
  return { why, tag: "in the text", columns: [logprobs], hint };
}
