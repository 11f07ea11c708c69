// The Decide view: questions about a text, and the odds of each answer.

import { DECISIONS, send } from "./api.js";
import { element } from "./dom.js";
import { numbers } from "./form.js";
import { percent, share } from "./format.js";
import { Panel } from "./panel.js";
import { QuestionsForm, inFormTerms, questionsOf } from "./questions.js";
import { Result } from "./result.js";

// Where the wording changes. The figures stand beside it.
const CLEAR_LEAD = 0.05;
const LOW_COVERAGE = 0.5;
const SMALL_SPREAD = 0.05;
const LARGE_SPREAD = 0.15;

class Decision extends Result {
  /** A card for each question. */
  cards = [];

  get isVisible() {
    return this.cards.length > 0;
  }
}

const answers = element("div", { class: "stack" });

export const panel = new Panel("deciding", {
  Form: QuestionsForm,
  nodes: [answers],
  request(values) {
    const questions = questionsOf(values);
    const body = { input: values.input, questions, ...numbers(values, "orderings") };
    return { route: DECISIONS, body };
  },
  async start(values, request, signal) {
    const decision = new Decision(values, request);
    panel.show(decision);
    const reply = await send(request, signal).catch((error) => {
      if (error.param) error.message = inFormTerms(error.message);
      throw error;
    });
    decision.note(reply);
    decision.warnings = new Set([...decision.warnings].map(inFormTerms));
    decision.cards = reply.answers.map((answer, index) => card(answer, index, request.body));
  },
  draw({ cards }) {
    if (answers.firstChild !== cards[0]) answers.replaceChildren(...cards);
  },
});

/** `[text, probability]` for each option, in the order given. */
function optionsOf({ type, probability, probabilities }) {
  if (type !== "predicate")
    return probabilities.map((it) => [it.label ?? it.value, it.probability]);
  return Object.entries({ Yes: probability, No: 1 - probability });
}

function card(answer, index, { questions, orderings }) {
  const options = optionsOf(answer);
  const [first, second] = options.toSorted((a, b) => b[1] - a[1]);
  const leader = first[1] - second[1] >= CLEAR_LEAD ? first : null;
  const row = (option) =>
    element(
      "tr",
      { class: option === leader ? "chosen" : "" },
      element("th", { scope: "row", dir: "auto" }, option[0]),
      element("td", {}, share(option[1])),
    );
  const title = questions[index].instructions.trim() || `Question ${index + 1}`;
  const notes = [
    answer.type === "score" && scoreNote(answer.score, options),
    coverageNote(answer.coverage),
    answer.type === "choice" && spreadNote(answer.spread, orderings),
  ];
  return element(
    "section",
    { class: "answer card" },
    element(
      "div",
      { class: "asked" },
      element("h3", { dir: "auto" }, title),
      element("p", { class: leader ? "verdict" : "faint" }, leader?.[0] ?? "Too close to call"),
    ),
    element("table", { "aria-label": title }, element("tbody", {}, ...options.map(row))),
    element("dl", { class: "notes" }, ...notes.filter(Boolean).flat()),
  );
}

const note = (name, figure, meaning, isDoubtful = false) => [
  element("dt", { class: isDoubtful ? "doubtful" : "" }, `${name} `, element("b", {}, figure)),
  element("dd", {}, meaning),
];

function scoreNote(score, levels) {
  const scale = `from 0 (${levels[0][0]}) to ${levels.length - 1} (${levels.at(-1)[0]})`;
  return note("Score", score.toFixed(2), `The average level, ${scale}.`);
}

function coverageNote(coverage) {
  const isLow = coverage < LOW_COVERAGE;
  const meaning = isLow
    ? "The model would rather say something else, so the bars mean little."
    : "The chance that the model gives one of these answers at all.";
  return note("Coverage", percent(coverage), meaning, isLow);
}

function spreadNote(spread, orderings) {
  if (orderings === 1) {
    return note("Spread", "unknown", "It was asked in one order, which may have swayed it.");
  }
  const isLarge = spread >= LARGE_SPREAD;
  const effect = isLarge
    ? "The model went largely by an option’s place in the list."
    : `The order mattered ${spread < SMALL_SPREAD ? "very little" : "somewhat"}.`;
  const meaning = "The bars average several orders of the options, and one order was this far off.";
  return note("Spread", percent(spread), `${meaning} ${effect}`, isLarge);
}
