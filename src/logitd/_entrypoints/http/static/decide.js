// The Decide view: questions about a text, and the odds of each answer.

import { DECISIONS, Failure, send } from "./api.js";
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
const CLOSE_TO_LEVEL = 0.15;
// Not the start of a range or a date, nor of a number with a comma, which reads two ways.
const NUMBER = /^[-+]?(\d+(\.\d+)?|\.\d+)(?![-–.,/]?\d)/;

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
    if (!values.input.trim()) {
      throw new Failure("No text yet", "Type a text to ask about.", { param: "input" });
    }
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
    // Each such answer's card says so itself.
    const warnings = reply.warnings?.filter(({ code }) => code !== "uninformative");
    decision.note({ ...reply, warnings });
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

/** `{why, advice}` if the figures are no answer to the question. */
function doubtOf({ coverage, uninformative }) {
  if (coverage < LOW_COVERAGE) {
    return {
      why: "The model would rather say something else than any of these answers.",
      advice: "Ask a question that these answers fit, or try a larger chat model.",
    };
  }
  if (!uninformative) return null;
  return {
    why: "The model went by where each answer stood in the list, more than by its meaning.",
    advice: "Try a larger chat model, or rank the answers as continuations in the Score view.",
  };
}

function card(answer, index, { questions, orderings }) {
  const options = optionsOf(answer);
  const doubt = doubtOf(answer);
  const [first, second] = options.toSorted((a, b) => b[1] - a[1]);
  const leader = !doubt && first[1] - second[1] >= CLEAR_LEAD ? first : null;
  const row = (option) =>
    element(
      "tr",
      { class: option === leader ? "chosen" : "" },
      element("th", { scope: "row" }, isolated(option[0])),
      element("td", {}, share(option[1])),
    );
  const title = questions[index].instructions.trim() || `Question ${index + 1}`;
  const verdict = leader
    ? element("p", { class: "verdict" }, isolated(leader[0]))
    : element("p", { class: "faint" }, doubt ? "No verdict" : "Too close to call");
  const notes = [
    answer.type === "score" && !doubt && averageNote(answer.score, options),
    note("Coverage", percent(answer.coverage), "How often the model gives any listed answer."),
    answer.type !== "predicate" && orderNote(answer, orderings),
  ];
  return element(
    "section",
    { class: doubt ? "answer card doubtful" : "answer card" },
    element("div", { class: "asked" }, element("h3", { dir: "auto" }, title), verdict),
    doubt && element("p", { class: "doubt" }, `${doubt.why} `, element("span", {}, doubt.advice)),
    element("table", { "aria-label": title }, element("tbody", {}, ...options.map(row))),
    element("dl", { class: "notes" }, ...notes.filter(Boolean).flat()),
  );
}

const isolated = (text) => element("bdi", {}, text);

const note = (name, figure, ...meaning) => [
  element("dt", {}, `${name} `, element("b", {}, figure)),
  element("dd", {}, ...meaning),
];

/** The number that each level starts with, as in "4" or "4 stars", if they rise or fall. */
function scaleOf(levels) {
  const values = levels.map(([label]) => Number(label.replace("−", "-").match(NUMBER)?.[0]));
  const steps = values.slice(1).map((value, i) => value - values[i]);
  return steps.every((step) => step > 0) || steps.every((step) => step < 0) ? values : null;
}

/** `place` is the server's mean, which counts the levels from 0. */
function averageNote(place, levels) {
  const name = (index) => isolated(levels[index][0]);
  const scale = scaleOf(levels);
  if (scale) {
    const mean = levels.reduce((sum, [, probability], i) => sum + probability * scale[i], 0);
    const range = ["On your scale, from ", name(0), " to ", name(levels.length - 1), "."];
    return note("Average", mean.toFixed(2), ...range);
  }
  const nearest = Math.round(place);
  const offset = place - nearest;
  if (Math.abs(offset) < CLOSE_TO_LEVEL) return note("Average", "", "About ", name(nearest), ".");
  const other = name(nearest + Math.sign(offset));
  return note("Average", "", "Nearest to ", name(nearest), ", on the side of ", other, ".");
}

function orderNote({ type, spread }, orderings) {
  if (orderings === 1) {
    return note("Spread", "unknown", "It was asked in one order, which may have swayed it.");
  }
  if (type !== "choice") return null;
  const effect =
    spread < SMALL_SPREAD ? "very little" : spread < LARGE_SPREAD ? "somewhat" : "a lot";
  const meaning = "The bars average several orders of the options, and one order was this far off.";
  return note("Spread", percent(spread), `${meaning} The order mattered ${effect}.`);
}
