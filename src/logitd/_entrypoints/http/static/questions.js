// The Decide view's form, whose questions come and go.
//
// A question's fields are named for its place, as in `questions[1].type`, much as the server's
// errors name them.

import { Form } from "./form.js";

const EXAMPLE = [
  { type: "predicate", instructions: "Is the customer happy?" },
  { type: "score", instructions: "Rate the review.", options: "bad\nokay\ngood\nexcellent" },
  { type: "choice", instructions: "What is the sentiment?", options: "positive\nnegative" },
];
const OPTION_LABELS = { choice: "Options, one a line", score: "Levels, one a line, lowest first" };
const PARAM = /questions\[(\d+)\](?:\.(\w+))?/;

const template = document.getElementById("question");
const list = document.getElementById("questions");
const adder = document.getElementById("add-question");

const part = (question, name) => question.querySelector(`[data-part=${name}]`);
const countIn = (values) => Object.keys(values).filter((name) => name.endsWith(".type")).length;

/** The questions among a form's `values`, as `/v1/decisions` takes them. */
export function questionsOf(values) {
  return Array.from({ length: countIn(values) }, (_, index) => {
    const field = (name) => values[`questions[${index}].${name}`];
    const question = { type: field("type"), instructions: field("instructions") };
    const lines = field("options").split("\n");
    const options = lines.map((line) => line.trim()).filter(Boolean);
    if (question.type === "choice") question.choices = options.map((value) => ({ value }));
    if (question.type === "score") question.levels = options.map((label) => ({ label }));
    return question;
  });
}

/** A server's message, with a question called what the form calls it. */
export const inFormTerms = (message) =>
  message.replace(/`questions\[(\d+)\][^`]*`/, (_, index) => `Question ${Number(index) + 1}`);

/** The values become the fields' defaults, so that they outlast the form's reset. */
function question({ type = "predicate", instructions = "", options = "" } = {}) {
  const node = document.importNode(template.content.firstElementChild, true);
  node.querySelector(`option[value=${type}]`).defaultSelected = true;
  part(node, "instructions").defaultValue = instructions;
  part(node, "options").defaultValue = options;
  return node;
}

/** Brings names, labels and buttons into line with each question's place and type. */
function renumber() {
  for (const [index, node] of [...list.children].entries()) {
    for (const field of node.querySelectorAll("[data-part]")) {
      field.name = `questions[${index}].${field.dataset.part}`;
    }
    node.ariaLabel = node.querySelector(".place").textContent = `Question ${index + 1}`;
    const remover = node.querySelector(".remove");
    remover.ariaLabel = remover.title = `Remove question ${index + 1}`;
    remover.hidden = list.children.length === 1;
    const label = part(node, "options").parentElement;
    label.firstElementChild.textContent = OPTION_LABELS[part(node, "type").value] ?? "";
    label.hidden = !label.firstElementChild.textContent;
  }
}

export class QuestionsForm extends Form {
  constructor(id, node) {
    super(id, node);
    node.addEventListener("reset", () => this.fit({}));
    adder.addEventListener("click", () => {
      list.append(question());
      this.edited();
      part(list.lastElementChild, "type").focus();
    });
    list.addEventListener("click", ({ target }) => {
      if (!target.matches(".remove")) return;
      const removed = target.closest("fieldset");
      const next = removed.nextElementSibling;
      removed.remove();
      // An error names a question by a number that may now be another's.
      this.blame(null);
      this.edited();
      (next ? part(next, "type") : adder).focus();
    });
    list.addEventListener("input", ({ target }) => {
      target.closest("fieldset").querySelector(".fault").textContent = "";
    });
  }

  fit(values) {
    const blanks = Array.from({ length: countIn(values) }, () => ({}));
    list.replaceChildren(...(blanks.length ? blanks : EXAMPLE).map(question));
    renumber();
  }

  tidy() {
    renumber();
  }

  /** The form is long, so a question's error is repeated under it. */
  blame(error) {
    const [, index, field = "instructions"] = error?.param?.match(PARAM) ?? [];
    const name = ["choices", "levels"].includes(field) ? "options" : field;
    if (index === undefined) super.blame(error);
    else this.pointOut(`questions[${index}].${name}`);
    for (const [place, node] of [...list.children].entries()) {
      node.querySelector(".fault").textContent = place === Number(index) ? error.message : "";
    }
  }
}
