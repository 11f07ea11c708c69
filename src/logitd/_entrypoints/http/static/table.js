// The table of what else could have stood in a token's place.
//
// A column is `{heading, kind, cell(name), rest(names)}`, where `rest` fills the last row.

import { arrange, button, element, headingRow } from "./dom.js";
import { noShare, share, spelled, tokenName } from "./format.js";

export const PENDING = "…";

const shareOrWord = (found) =>
  typeof found === "number" ? share(Math.exp(found)) : noShare(found);

/**
 * `logprobOf(name)` gives a number, or a word where there is none. `others` is the word for the
 * tokens outside the table, if they have no figure.
 */
export function shareColumn(heading, logprobOf, others = null) {
  const chance = (found) => (typeof found === "number" ? Math.exp(found) : 0);
  const left = (names) => names.reduce((rest, name) => rest - chance(logprobOf(name)), 1);
  return {
    heading,
    cell: (name) => shareOrWord(logprobOf(name)),
    rest: (names) => (others ? noShare(others) : share(Math.max(left(names), Number.EPSILON))),
  };
}

export class Alternatives {
  #head = element("thead");
  #body = element("tbody");
  #others = row("faint", "all others");
  #rows = new Map();
  #token = null;
  #handlers = {};
  node = element("table", {}, this.#head, this.#body);

  /**
   * `tag` labels the token's own row. With `onPick(name)`, the other rows are buttons.
   * Figures arrive late, so a row keeps its buttons: a click or the focus may be on one.
   */
  draw(token, { names, added, columns, tag, onPick, onRemove }) {
    if (token !== this.#token) this.#rows.clear();
    this.#token = token;
    this.#handlers = { onPick, onRemove };
    const headings = columns.map((column) => [column.heading, column.kind]);
    this.#head.replaceChildren(headingRow([["Token"], ...headings]));
    const rows = names.map((name) => {
      if (!this.#rows.has(name)) this.#rows.set(name, this.#row(name, tag));
      const node = this.#rows.get(name);
      if (!added.has(name)) node.querySelector(".remove")?.remove();
      else if (!node.querySelector(".remove")) node.cells[0].append(this.#remover(name));
      return fill(node, columns, (column) => column.cell(name));
    });
    arrange(this.#body, [...rows, fill(this.#others, columns, (column) => column.rest(names))]);
  }

  #row(name, tag) {
    if (name === this.#token.name) {
      return row("chosen", tokenName(name), " ", element("span", { class: "tag" }, tag));
    }
    if (!this.#handlers.onPick) return row("", tokenName(name));
    const pick = () => this.#handlers.onPick(name);
    const picker = button(labelled(`Continue from ${spelled(name)}`, "name"), pick, spelled(name));
    return row("", picker);
  }

  #remover(name) {
    const remove = () => this.#handlers.onRemove(name);
    return button(labelled(`Remove ${spelled(name)}`, "remove"), remove, "×");
  }
}

const labelled = (label, kind) => ({ class: kind, title: label, "aria-label": label });

function row(kind, ...heading) {
  return element("tr", { class: kind }, element("th", { scope: "row" }, ...heading));
}

function fill(node, columns, content) {
  const cell = (column) => element("td", { class: column.kind ?? "" }, content(column));
  arrange(node, [node.cells[0], ...columns.map(cell)]);
  return node;
}
