// The Steer view's second panel: the masked odds of whole texts, beside the model's own.

import { Failure } from "./api.js";
import { ComparedOdds, MOST_ROWS, SEARCH } from "./compared.js";
import { element, headingRow, say } from "./dom.js";
import { Form, numbers } from "./form.js";
import { counted, noShare, percent, share, spelled } from "./format.js";
import { Panel } from "./panel.js";
import { promptRequest, settingsOf } from "./reply.js";
import { NOUNS, panel as steering } from "./steer.js";
import { PENDING } from "./table.js";

const EXAMPLE = {
  prompt: "The theory of relativity was developed by",
  chat: false,
  kind: "regex",
  regex: " (Albert Camus|Einstein|Isaac Newton)",
  max_tokens: "64",
};
const NO_MASK =
  "A program can do anything at each step, so it has no set of valid texts to weigh. " +
  "Steer with a schema, a pattern or a grammar.";
const MOST_TOKENS = 128;
const LEAST_EXCESS = 0.01;
const HEADINGS = [["Text"], ["Under the mask"], ["Under the model"]];

/** It has no fields of its own, and stands for those of the form above that bear on the odds. */
class BorrowedForm extends Form {
  constructor(id, node) {
    super(id, node);
    steering.form.node.addEventListener("edit", () => this.edited());
  }

  values() {
    const { prompt, chat, kind, [kind]: source, max_tokens, seed } = steering.form.values();
    return { prompt, chat, kind, source, max_tokens, seed };
  }

  tidy() {
    const { kind } = this.values();
    const scope = `It takes the prompt and ${NOUNS[kind]} from the form above, at temperature 1.`;
    say(this.node.querySelector(".scope"), kind === "sampler_wasm" ? NO_MASK : scope);
  }

  loadExample() {
    steering.form.fill(EXAMPLE);
    steering.submit();
  }

  /** The form above may be pointing out an error of its own run, which stays. */
  blame(error) {
    if (error?.param) steering.form.blame(error);
  }
}

const finding = element("p", { class: "why", role: "status" });
const body = element("tbody");
const table = element("table", {}, element("thead", {}, headingRow(HEADINGS)), body);
const notes = element("dl", { class: "notes" });

export const panel = new Panel("comparing", {
  Form: BorrowedForm,
  nodes: [finding, element("div", { class: "odds card" }, table, notes)],
  idle: "Press Compare for the form above, or Example for a pattern that misleads.",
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
    const texts = likeliestTexts(odds);
    say(finding, ...findingOf(odds, texts));
    body.replaceChildren(...rows(odds, texts));
    const note = (name, text) => [element("dt", {}, name), element("dd", {}, text)];
    say(notes, ...note("The mask", maskNote(odds)), ...note("The model", modelNote(odds)));
  },
});

const shareIn = (shares, text) => shares?.get(text) ?? 0;

/** A single space inside a text is plain to see. Others are not. */
function textName(text) {
  const shown = spelled(text).replace(/(?<=[^␣])␣(?=[^␣])/gu, " ");
  return element("span", { class: text ? "name" : "faint" }, shown || "(no text)");
}

function likeliestTexts({ masked, exact }) {
  const texts = new Set([...masked.keys(), ...(exact?.keys() ?? [])]);
  const weight = (text) => Math.max(shareIn(masked, text), shareIn(exact, text));
  return [...texts].sort((a, b) => weight(b) - weight(a));
}

function rows({ draws, masked, exact, isComparing }, texts) {
  const [listed, others] = [texts.slice(0, MOST_ROWS), texts.slice(MOST_ROWS)];
  const cell = (shares, texts, absence) => {
    const sum = texts.reduce((sum, text) => sum + shareIn(shares, text), 0);
    return element("td", {}, texts.some((it) => shares?.has(it)) ? share(sum) : noShare(absence));
  };
  const unweighed = isComparing ? PENDING : "–";
  const row = (texts, ...heading) =>
    element(
      "tr",
      {},
      element("th", { scope: "row" }, ...heading),
      cell(masked, texts, "not drawn"),
      cell(exact, texts, exact ? "not found" : unweighed),
    );
  const cut = (text) => draws.cut.has(text) && element("small", {}, " cut at max_tokens");
  const rest = element("span", { class: "faint" }, counted(others.length, "other"));
  return [
    ...listed.map((text) => row([text], textName(text), cut(text))),
    ...(others.length ? [row(others, rest)] : []),
  ];
}

function findingOf({ draws, masked, exact, search, isComparing }, texts) {
  if (!exact)
    return [isComparing ? "Weighing the valid texts…" : "These are the mask’s odds alone."];
  const excess = (text) => shareIn(masked, text) - shareIn(exact, text);
  const text = texts.reduce((most, text) => (excess(text) > excess(most) ? text : most));
  // Beside a search, the mask's shares are counts. This is at least four standard errors of any.
  const noise = search ? 2 / Math.sqrt(draws.count) : 0;
  const lead = search ? "The mask" : "Among these texts alone, the mask";
  if (excess(text) < Math.max(noise, LEAST_EXCESS)) return [`${lead} shows no clear bias.`];
  const [given, due] = [masked, exact].map((shares) => percent(shareIn(shares, text)));
  return [`${lead} gives `, textName(text), ` ${given}, where the model gives it ${due}.`];
}

function maskNote({ draws, maxTokens, listedMass }) {
  const drawn = `${counted(draws.count, "draw")} of up to ${counted(maxTokens, "token")}`;
  const note = `${drawn} gave ${counted(draws.texts, "text")}.`;
  if (listedMass === null) return note;
  return `${note} Listed are the likeliest that ended, with ${percent(listedMass)} of its odds in all.`;
}

function modelNote({ exact, search, isComparing }) {
  if (!exact) return isComparing ? PENDING : "Not weighed.";
  if (!search) {
    return (
      "The valid texts could not all be weighed, so each column shares 100% among these, " +
      "in the tokens that were drawn. The model may prefer a text that the mask never drew."
    );
  }
  const { total, unexplored, proven } = search;
  return [
    `A search found ${counted(exact.size, "text")},`,
    proven ? "and proved the list and its order." : "with no proof that there are no more.",
    unexplored > 0 && `What it left unexplored could add ${percent(unexplored)} to their total.`,
    `With no mask, the chance of a valid text is ${percent(total)}.`,
  ]
    .filter(Boolean)
    .join(" ");
}
