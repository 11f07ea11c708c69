// The Score view: a text's surprisal, and a ranking of continuations.

import { COMPLETIONS, LOGLIKELIHOOD, send } from "./api.js";
import { element, table } from "./dom.js";
import { bits, counted, percent, shaded, share, tokenName } from "./format.js";
import { Inspector, favourite, shareColumn, standing } from "./inspector.js";
import { Panel } from "./panel.js";
import { Passage } from "./passage.js";
import { ALTERNATIVES, likeliest, textDecoder, tokensOf } from "./tokens.js";

export function openScore() {
  scoring().submit();
  ranking().submit();
}

function scoring() {
  const inspector = new Inspector();
  const passage = new Passage("Scored tokens", (token) => inspector.show(token, details(token)));
  const panel = new Panel("scoring", {
    result: [passage.node, inspector.node],
    request() {
      const prompt = panel.fields.prompt.value;
      const body = { prompt, echo: true, max_tokens: 0, logprobs: ALTERNATIVES };
      return { route: COMPLETIONS, body };
    },
    async show(request, signal) {
      const tokens = tokensOf((await send(request, signal)).choices[0]);
      passage.reset();
      passage.append(tokens);
      passage.summarise(summary(tokens));
      panel.reveal();
      passage.select(mostTelling(tokens));
    },
  });
  return panel;
}

function summary(tokens) {
  const scored = tokens.filter((token) => token.logprob !== null);
  if (!scored.length) return "No token to score";
  const total = scored.reduce((sum, token) => sum + token.logprob, 0);
  return [
    `${counted(scored.length, "token")} scored`,
    `logprob ${total.toFixed(2)}`,
    `perplexity ${Math.exp(-total / scored.length).toFixed(2)}`,
  ].join(" · ");
}

/** Where the text falls furthest below the model's first choice. */
function mostTelling(tokens) {
  const gaps = tokens.map((token) => (token.top.get(likeliest(token)) ?? 0) - (token.logprob ?? 0));
  return gaps.reduce((widest, gap, index) => (gap > gaps[widest] ? index : widest), 0);
}

function details(token) {
  if (token.logprob === null) {
    return { why: [tokenName(token.name), " has no score, as nothing comes before it."] };
  }
  const why = [...standing(token), `That is ${bits(token.logprob).toFixed(1)} bits of surprisal.`];
  if (likeliest(token) !== token.name) why.push(" The model expected ", ...favourite(token), ".");
  const logprobs = {
    heading: "logprob",
    kind: "number",
    cell: (name) => token.top.get(name).toFixed(3),
    rest: () => "",
  };
  return {
    why,
    tag: "in the text",
    columns: [shareColumn("Model’s probability", token, "0%"), logprobs],
    hint: "The arrow keys move through the text. ␣ is a space.",
  };
}

function ranking() {
  const card = element("div", { class: "ranking card" });
  const panel = new Panel("ranking", {
    result: [card],
    request() {
      const { prompt, continuations, spaced } = panel.fields;
      const lines = continuations.value.split("\n").filter(Boolean);
      const given = lines.map((line) => (spaced.checked ? ` ${line}` : line));
      return { route: LOGLIKELIHOOD, body: { prompt: prompt.value, continuations: given } };
    },
    async show(request, signal) {
      const { choices } = await send(request, signal);
      const headings = [
        ["Rank", "number"],
        ["Continuation"],
        ["logprob", "number"],
        ["Share among these"],
      ];
      choices.sort((a, b) => b.logprob - a.logprob);
      card.replaceChildren(table(headings, choices.map(candidate)));
      panel.reveal();
    },
  });
  return panel;
}

function candidate(choice, index) {
  const decode = textDecoder();
  const pieces = choice.tokens.flatMap((name, place) => {
    const logprob = choice.token_logprobs[place];
    const [space, span] = shaded(decode(name), logprob);
    span.title = percent(Math.exp(logprob));
    return [space, span];
  });
  return element(
    "tr",
    { class: index ? "" : "chosen" },
    element("td", { class: "number faint" }, String(index + 1)),
    element("th", { scope: "row" }, ...pieces),
    element("td", { class: "number" }, choice.logprob.toFixed(3)),
    element("td", {}, share(choice.probability)),
  );
}
