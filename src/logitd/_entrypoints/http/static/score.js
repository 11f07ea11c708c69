// The Score view's first panel: a text's surprisal and entropy, by token or by word.

import { COMPLETIONS, Failure } from "./api.js";
import { downloadCsv } from "./csv.js";
import { button, element, say } from "./dom.js";
import { counted, entropy, surprisal, tokenName, whole } from "./format.js";
import { Inspector, favourite, standing } from "./inspector.js";
import { Panel } from "./panel.js";
import { ScoredText } from "./scored.js";
import { ALTERNATIVES, MEASURES, likeliest } from "./tokens.js";

const UNITS = {
  token: "A row for each token, in nats. Divide by 0.693 for bits.",
  word: "A row for each word, with surprisal in bits and the rest in nats.",
};

const inspector = new Inspector("Scored tokens", () => panel.draw());
const units = element("span");
const saver = button({ class: "link" }, download, "Download CSV");
const downloader = element("span", { class: "download" }, saver, units);
const remark = element("span", { class: "remark", role: "status" });
inspector.passage.node.querySelector(".caption").append(remark, downloader);

export const panel = new Panel("scoring", {
  nodes: inspector.nodes,
  request({ prompt, prefix_token }) {
    if (!prompt) throw new Failure("No text yet", "Type a text to score.", { param: "prompt" });
    const body = { prompt, echo: true, max_tokens: 0, logprobs: ALTERNATIVES, measures: MEASURES };
    return { route: COMPLETIONS, body: { ...body, ...prefixField(prefix_token) } };
  },
  async start(values, request, signal) {
    const text = new ScoredText(values, request);
    panel.show(text);
    try {
      await text.score(signal, () => panel.draw());
    } finally {
      if (text.selected < 0) text.selected = mostTelling(text.tokens);
    }
  },
  draw(text) {
    const { by, shade } = panel.form.values();
    const passage = {
      opening: text.opening,
      summary: summary(text),
      isGrowing: text.isScoring,
      words: by === "word" ? text.words : null,
      byEntropy: shade === "entropy" && text.hasEntropy,
    };
    downloader.hidden = !text.isComplete;
    say(
      remark,
      ...prefixRemark(text),
      by === "word" && wordRemark(text),
      shade === "entropy" && entropyRemark(text),
    );
    say(units, text.isComplete && UNITS[passage.words ? "word" : "token"]);
    inspector.draw(text, passage, describe);
  },
});

/** As in `logitd score`, digits are an id, and there is always a prefix token. */
function prefixField(typed) {
  if (!typed) return { add_bos: true };
  return { prefix_token: /^\d+$/.test(typed) ? Number(typed) : typed };
}

function download() {
  const by = panel.result.words ? panel.form.values().by : "token";
  const { columns, rows } = panel.result.table(by);
  downloadCsv(`${by}s.csv`, columns, rows);
}

const prefixRemark = ({ prefix }) =>
  prefix
    ? ["The model read ", tokenName(prefix.name), " first, so that the first token has a score. "]
    : ["This engine puts no token first, so the first token has no score. "];

function wordRemark({ words, isComplete }) {
  if (words) return "A word’s surprisal also counts the chance that it ends where it does. ";
  return isComplete
    ? "A remote engine cannot score words, so these are tokens. "
    : "Words come once the whole text is scored. ";
}

const entropyRemark = ({ hasEntropy }) =>
  hasEntropy
    ? "Entropy is how unsure the model was before it saw what came."
    : "This engine gives no entropy, so the shade is surprisal.";

function summary({ tokens, length, isScoring, isComplete }) {
  const part = `${whole(tokens.length)} of ${whole(length ?? tokens.length)} tokens`;
  if (isScoring) return part;
  const scored = tokens.filter((token) => token.logprob !== null);
  if (!scored.length) return "No token to score";
  const total = scored.reduce((sum, token) => sum + token.logprob, 0);
  return [
    isComplete ? `${counted(scored.length, "token")} scored` : `Stopped after ${part}`,
    `logprob ${total.toFixed(2)} nats`,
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
  if (token.entropy !== undefined) {
    const tokens = Math.exp(token.entropy).toLocaleString("en", { maximumSignificantDigits: 2 });
    const likeness = tokens === "1" ? "" : `, like an even choice among ${tokens} tokens`;
    why.push(` The entropy here was ${entropy(token.entropy)}${likeness}.`);
  }
  const logprobs = {
    heading: "logprob, nats",
    kind: "number",
    cell: (name) => logprobOf(name).toFixed?.(3),
    rest: () => "",
  };
  const hint = "The arrow keys move through the text. ␣ is a space.";
  return { why, tag: "in the text", columns: [logprobs], hint };
}
