// The selected token: a sentence on why, and a table of what else could have stood there.

import { element, table } from "./dom.js";
import { noShare, percent, share, spelled, tokenName } from "./format.js";
import { ALTERNATIVES, isWhole, likeliest, rankOf } from "./tokens.js";

const ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth"];

/** The start of a sentence: where the token stood with the model. */
export function standing(token) {
  const rank = rankOf(token, token.name);
  const place =
    rank > ALTERNATIVES
      ? `outside the model’s top ${ALTERNATIVES}`
      : `the model’s ${ORDINALS[rank - 1]} choice`;
  return [tokenName(token.name), ` was ${place}, at ${percent(Math.exp(token.logprob))}. `];
}

/** The model's first choice and its probability, to go inside a sentence. */
export function favourite(token) {
  const name = likeliest(token);
  return [tokenName(name), ` (${percent(Math.exp(token.top.get(name)))})`];
}

/**
 * A column is `{heading, kind, cell(name), rest(names)}`, where `rest` fills the last row.
 * This one shows a distribution, with the word `absent` for a token that it does not list.
 */
export function shareColumn(heading, distribution, absent) {
  const { top } = distribution;
  const rest = [...top.values()].reduce((left, logprob) => left - Math.exp(logprob), 1);
  return {
    heading,
    cell: (name) => (top.has(name) ? share(Math.exp(top.get(name))) : noShare(absent)),
    rest: () => (isWhole(distribution) ? noShare(absent) : share(Math.max(rest, Number.EPSILON))),
  };
}

export class Inspector {
  #why = element("p", { class: "why", "aria-live": "polite" });
  #table = element("div");
  #hint = element("small");
  node = element("div", { class: "inspector" }, this.#why, this.#table, this.#hint);

  clear() {
    this.node.hidden = true;
  }

  /** `tag` labels the token's own row. With `onPick(name)`, the other rows are buttons. */
  show(token, { why, columns, tag, hint = "", onPick }) {
    const focused = [...this.#table.querySelectorAll("button")].indexOf(document.activeElement);
    this.node.hidden = false;
    this.#why.replaceChildren(...why);
    this.#hint.textContent = hint;
    this.#table.replaceChildren();
    if (!token.top.size) return;

    const names = [...new Set([...token.top.keys(), ...(token.processed?.top.keys() ?? [])])];
    const rows = names.map((name) => {
      const cells = columns.map((column) => [column.cell(name), column.kind]);
      if (name !== token.name) return row([onPick ? picker(name, onPick) : tokenName(name)], cells);
      return row([tokenName(name), " ", element("span", { class: "tag" }, tag)], cells, "chosen");
    });
    const rest = columns.map((column) => [column.rest(names), column.kind]);
    const headings = [["Token"], ...columns.map((column) => [column.heading, column.kind])];
    this.#table.append(table(headings, [...rows, row(["all others"], rest, "faint")]));
    // Figures arrive late, and must not take the keyboard's place away.
    this.#table.querySelectorAll("button")[focused]?.focus();
  }
}

function row(heading, cells, kind = "") {
  return element(
    "tr",
    { class: kind },
    element("th", { scope: "row" }, ...heading),
    ...cells.map(([content, kind = ""]) => element("td", { class: kind }, content)),
  );
}

function picker(name, onPick) {
  const label = `Continue from ${spelled(name)}`;
  const attributes = { type: "button", class: "name", title: label, "aria-label": label };
  const button = element("button", attributes, spelled(name));
  button.addEventListener("click", () => onPick(name));
  return button;
}
