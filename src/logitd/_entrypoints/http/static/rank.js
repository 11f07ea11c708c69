// The Score view's second panel: a ranking of continuations.

import { Failure, LOGLIKELIHOOD, send } from "./api.js";
import { element, headingRow } from "./dom.js";
import { percent, shaded, share } from "./format.js";
import { Panel } from "./panel.js";
import { Result } from "./result.js";
import { clustersOf, tokensOf } from "./tokens.js";

const HEADINGS = [
  ["Rank", "number"],
  ["Continuation"],
  ["logprob, nats", "number"],
  ["Share among these"],
];

class Ranking extends Result {
  /** A table row for each continuation, likeliest first. */
  rows = [];

  get isVisible() {
    return this.rows.length > 0;
  }
}

const body = element("tbody");
const table = element("table", {}, element("thead", {}, headingRow(HEADINGS)), body);

export const panel = new Panel("ranking", {
  nodes: [element("div", { class: "ranking card" }, table)],
  request(values) {
    const { continuations } = tidied(values);
    if (!continuations.length) {
      throw new Failure("Nothing to rank", "Type a continuation.", { param: "continuations" });
    }
    return { route: LOGLIKELIHOOD, body: { prompt: values.prompt, continuations } };
  },
  async start(values, request, signal) {
    const ranking = new Ranking(values, request);
    ranking.warnings = new Set(tidied(values).warnings);
    panel.show(ranking);
    const { choices } = ranking.note(await send(request, signal));
    // One that begins another gives up that one's share, so the logprob alone does not rank it.
    choices.sort((a, b) => b.probability - a.probability || b.logprob - a.logprob);
    ranking.rows = choices.map(row);
  },
  draw({ rows }) {
    if (body.firstChild !== rows[0]) body.replaceChildren(...rows);
  },
});

/** A space that nobody can see changes the tokens, and with them the winner. */
function tidied({ prompt, continuations: typed, spaced }) {
  const lines = typed.split("\n").filter((line) => line.trim());
  // The server moves whitespace from the end of the prompt to the start of each continuation.
  const [moved] = prompt.match(/\s*$/);
  const space = spaced && !moved ? " " : "";
  const all = lines.map((line) => (spaced ? space + line.trim() : line.trimEnd()));
  const continuations = [...new Set(all)];
  const isDoubled = moved && continuations.some((line) => line !== line.trimStart());
  const warnings = [
    lines.some((line) => line !== (spaced ? line.trim() : line.trimEnd())) &&
      "Spaces at the ends of lines were left out.",
    continuations.length < all.length && "A line that is repeated counts once.",
    (isDoubled || (moved && moved !== " ")) &&
      "The prompt ends in whitespace, which is scored as the start of each continuation.",
  ];
  return { continuations, warnings: warnings.filter(Boolean) };
}

function row(choice, index) {
  const pieces = clustersOf(tokensOf({ logprobs: choice })).flatMap((cluster) => {
    const [space, span] = shaded(cluster);
    span.title = percent(Math.exp(cluster.logprob));
    span.classList.toggle("space", /^[^\S\r\n]+$/.test(cluster.text));
    return [space && element("span", { class: "space" }, space), span];
  });
  return element(
    "tr",
    { class: index ? "" : "chosen" },
    element("td", { class: "number faint" }, String(index + 1)),
    element("th", { scope: "row", dir: "auto" }, ...pieces),
    element("td", { class: "number" }, choice.logprob.toFixed(3)),
    element("td", {}, share(choice.probability)),
  );
}
