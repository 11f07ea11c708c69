// The Steer view's second panel: the odds that a mask gives whole texts, beside the true ones.

import { Failure } from "./api.js";
import { ComparedOdds, SEARCH, sum } from "./compared.js";
import { element, say } from "./dom.js";
import { Form, numbers } from "./form.js";
import { counted, noShare, percent, share, spelled, whole } from "./format.js";
import { Panel } from "./panel.js";
import { promptRequest, settingsOf } from "./reply.js";
import { NOUNS, panel as steering } from "./steer.js";
import { PENDING } from "./table.js";

const EXAMPLE = {
  prompt: "The theory of relativity was developed by",
  chat: false,
  kind: "regex",
  source: " (Albert Camus|Einstein|Isaac Newton)",
  max_tokens: "64",
  seed: "1",
};
const NO_MASK =
  "A program can do anything at each step, so it has no set of valid texts to weigh. " +
  "Steer with a schema, a pattern or a grammar.";
const MOST_TOKENS = 128;
const MOST_ROWS = 8;
const LEAST_GAP = 0.01;
// Fewer draws than this say too little about a text's odds to make a percentage.
const LEAST_COUNT = 5;

/** Stands for the example, or for the fields of the form above that bear on the odds. */
class BorrowedForm extends Form {
  constructor(id, node) {
    super(id, node);
    steering.form.node.addEventListener("edit", () => this.edited());
    node.querySelector("[type=submit]").addEventListener("click", () => {
      this.fill({ isExample: false });
    });
  }

  values() {
    if (this.fields.isExample.checked) return { ...EXAMPLE, isExample: true };
    const { prompt, chat, kind, [kind]: source, max_tokens, seed } = steering.form.values();
    return { prompt, chat, kind, source, max_tokens, seed, isExample: false };
  }

  tidy() {
    const { kind } = steering.form.values();
    const scope = `Compare takes the prompt and ${NOUNS[kind]} above, at temperature 1.`;
    say(this.node.querySelector(".scope"), kind === "sampler_wasm" ? NO_MASK : scope);
  }

  /** The form above may be pointing out an error of its own run, which stays. */
  blame(error) {
    if (error?.param && !this.fields.isExample.checked) steering.form.blame(error);
  }
}

const finding = element("p", { class: "why", role: "status" });
const given = element("dl", { class: "notes given" });
const [maskBasis, trueBasis] = [element("small"), element("small")];
const heading = (...parts) => element("th", { scope: "col" }, ...parts);
const head = [heading("Text"), heading("Masked odds", maskBasis), heading("True odds", trueBasis)];
const body = element("tbody");
const table = element("table", {}, element("thead", {}, element("tr", {}, ...head)), body);
const notes = element("dl", { class: "notes" });

const note = (name, ...parts) => [element("dt", {}, name), element("dd", {}, ...parts)];

export const panel = new Panel("comparing", {
  Form: BorrowedForm,
  nodes: [finding, element("div", { class: "odds card" }, given, table, notes)],
  request(values) {
    const { prompt, chat, kind, source } = values;
    if (kind === "sampler_wasm") throw new Failure("Not for a program", NO_MASK);
    const length = Math.min(numbers(values, "max_tokens").max_tokens ?? Infinity, MOST_TOKENS);
    return promptRequest(prompt, chat, { [kind]: source, max_tokens: length, ...SEARCH });
  },
  async start(values, request, signal) {
    const odds = new ComparedOdds(values, request);
    panel.show(odds);
    await odds.compare(settingsOf(values).seed, signal, () => panel.draw());
  },
  draw(odds) {
    const { draws, search, isWeighed, values } = odds;
    // Any of a great many texts may be drawn once.
    const weight = ({ count, share }) => Math.max(count > 1 ? count / draws : 0, share);
    const rows = odds.rows.sort((a, b) => weight(b) - weight(a));
    given.hidden = !values.isExample;
    say(
      given,
      ...note("Example prompt", EXAMPLE.prompt),
      ...note("Pattern", element("code", {}, EXAMPLE.source)),
    );
    say(finding, ...findingOf(odds, rows));
    say(maskBasis, draws > 0 && `estimated from ${counted(draws, "draw")}`);
    say(trueBasis, isWeighed && (search ? "from a search" : "estimated among these texts"));
    body.replaceChildren(...tableRows(odds, rows));
    say(notes, ...note("Masked odds", maskNote(odds)), ...note("True odds", trueNote(odds)));
  },
});

/** A single space inside a text is plain to see. Others are not. */
function textName(text) {
  const shown = spelled(text).replace(/(?<=[^␣])␣(?=[^␣])/gu, " ");
  return element("span", { class: text ? "name" : "faint" }, shown || "(no text)");
}

/** The least and the most that a share could be, once the search had explored everything. */
const boundsOf = ({ unexplored }, part) =>
  [part, part + unexplored].map((bound) => bound / (1 + unexplored));

const isEstimate = ({ search }, part) =>
  !search || new Set(boundsOf(search, part).map(percent)).size > 1;

function tableRows(odds, rows) {
  const { draws, search, isWeighed, isComparing } = odds;
  const missing = () => noShare(isComparing ? PENDING : "–");
  const masked = (count) => {
    if (!draws) return missing();
    if (count >= LEAST_COUNT) return share(count / draws, { isEstimate: true });
    return noShare(count ? counted(count, "draw") : "not drawn");
  };
  const exact = (shares) => {
    if (!isWeighed) return missing();
    const part = sum(shares);
    if (!isEstimate(odds, part)) return share(part);
    if (search && part < search.unexplored) {
      return noShare(`up to ${percent(boundsOf(search, part)[1])}`);
    }
    const isKnown = shares.some((share) => share !== null);
    return isKnown ? share(part, { isEstimate: true }) : noShare("not weighed");
  };
  const line = (rows, ...heading) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, ...heading),
      element("td", {}, masked(sum(rows.map(({ count }) => count)))),
      element("td", {}, exact(rows.map(({ share }) => share))),
    );
  const cut = ({ isCut }) => isCut && element("small", {}, " cut at max_tokens");
  const others = rows.slice(MOST_ROWS);
  const rest = element("span", { class: "faint" }, counted(others.length, "other"));
  return [
    ...rows.slice(0, MOST_ROWS).map((row) => line([row], textName(row.text), cut(row))),
    ...(others.length ? [line(others, rest)] : []),
  ];
}

function findingOf(odds, rows) {
  const { draws, search, isWeighed, isComparing } = odds;
  if (!isWeighed || !draws) return [isComparing ? "Comparing…" : "The comparison did not finish."];
  // Good and Turing's estimate of how often a further draw would give a new text.
  const unseen = rows.filter(({ count }) => count === 1).length / draws;
  const unweighed = sum(rows.map(({ count, share }) => (share === null ? count : 0))) / draws;
  if (!search && unseen + unweighed > 0.25) {
    const best = rows.reduce((best, row) => (row.share > best.share ? row : best));
    return [
      "There are too many valid texts to compare their odds. ",
      "Of those that turned up, the model likes ",
      textName(best.text),
      " best.",
    ];
  }
  const gap = ({ count, share }) => Math.abs(count / draws - share);
  const row = rows
    .filter(({ share }) => search || share !== null)
    .reduce((widest, row) => (gap(row) > gap(widest) ? row : widest));
  // At least four standard errors of any text's share of the draws.
  const noise = 2 / Math.sqrt(draws);
  if (gap(row) < Math.max(noise, LEAST_GAP)) return ["The mask shows no clear bias."];
  const often =
    row.count < LEAST_COUNT
      ? `in ${whole(row.count)} of ${whole(draws)} draws`
      : `${percent(row.count / draws)} of the time`;
  const about = isEstimate(odds, row.share ?? 0) ? "an estimated " : "";
  const truth = `Its true odds are ${about}${percent(row.share ?? 0)}.`;
  return ["The mask gives ", textName(row.text), ` ${often}. ${truth}`];
}

function maskNote({ maxTokens, isJson, values }) {
  const often = `How often each text comes out when ${NOUNS[values.kind]} steers the model`;
  const merged = isJson ? " JSON of equal value is one row, however it is laid out." : "";
  return `${often}, in up to ${counted(maxTokens, "token")}.${merged}`;
}

function trueNote({ search, isWeighed, rows }) {
  const meaning =
    "What the model itself believes: how often each would come out if it wrote freely, " +
    "and only the valid texts were kept.";
  if (!isWeighed) return meaning;
  const weighed = counted(rows.filter(({ share }) => share !== null).length, "text");
  if (!search) {
    return (
      `${meaning} The search could not cover every way to write a valid text, so these are ` +
      `estimates, shared among the ${weighed} that turned up. The model may prefer another.`
    );
  }
  return [
    `${meaning} A search found ${weighed}.`,
    search.unexplored > 0 && `What it left unexplored could add ${percent(search.unexplored)}.`,
    `With no mask, the chance of a valid text is ${percent(Math.exp(search.logprob))}.`,
  ]
    .filter(Boolean)
    .join(" ");
}
