// Shaded running text, in which one token is selected by pointer or by arrow keys.

import { element } from "./dom.js";
import { percent, shaded, spelled } from "./format.js";
import { textDecoder } from "./tokens.js";

const SCALE = [2, 10, 100, 1000, 10000];
let serial = 0;

function legend() {
  const samples = SCALE.map((odds) =>
    element("span", { class: `token one-in-${odds}` }, `${100 / odds}%`),
  );
  return element("span", { class: "legend" }, "Probability", ...samples);
}

export class Passage {
  tokens = [];
  /** The selected token's index, or -1. */
  selected = -1;
  #spans = [];
  #decode = textDecoder();
  #summary = element("span", { class: "summary", role: "status" });
  #text;
  #onSelect;

  constructor(label, onSelect) {
    this.#onSelect = onSelect;
    this.#text = element("div", {
      class: "passage",
      dir: "auto",
      role: "listbox",
      tabindex: "0",
      "aria-label": label,
      "aria-orientation": "horizontal",
    });
    const caption = element("div", { class: "caption" }, this.#summary, legend());
    this.node = element("div", { class: "card" }, this.#text, caption);
    this.#text.addEventListener("click", ({ target }) => this.select(this.#spans.indexOf(target)));
    this.#text.addEventListener("keydown", (event) => this.#move(event));
  }

  /** Starts again, with `prompt` as unshaded text before the tokens. */
  reset(prompt = "", { monospace = false } = {}) {
    this.tokens = [];
    this.#spans = [];
    this.selected = -1;
    this.#decode = textDecoder();
    this.#text.replaceChildren(element("span", { class: "prompt", "aria-hidden": "true" }, prompt));
    this.#text.removeAttribute("aria-activedescendant");
    this.#text.classList.toggle("source", monospace);
    this.summarise("");
  }

  append(tokens) {
    for (const token of tokens) {
      const [space, span] = shaded(this.#decode(token.name), token.logprob);
      const chance = token.logprob === null ? "not scored" : percent(Math.exp(token.logprob));
      span.id = `token-${serial++}`;
      span.setAttribute("role", "option");
      span.setAttribute("aria-label", `${spelled(token.name)}, ${chance}`);
      this.tokens.push(token);
      this.#spans.push(span);
      this.#text.append(space, span);
    }
  }

  /** Gives a token a dagger, which a screen reader announces as `meaning`. */
  mark(index, meaning) {
    const span = this.#spans[index];
    span.classList.add("marked");
    span.setAttribute("aria-label", `${span.getAttribute("aria-label")}, ${meaning}`);
  }

  summarise(text) {
    this.#summary.textContent = text;
  }

  focus() {
    this.#text.focus();
  }

  select(index) {
    const span = this.#spans[index];
    if (!span) return;
    this.#spans[this.selected]?.removeAttribute("aria-selected");
    this.selected = index;
    span.setAttribute("aria-selected", "true");
    this.#text.setAttribute("aria-activedescendant", span.id);
    this.#scrollTo(span);
    this.#onSelect(this.tokens[index], index);
  }

  /** Selects `index`, unless the user has chosen already; then their token is shown afresh. */
  suggest(index) {
    this.select(this.selected < 0 ? Math.max(index, 0) : this.selected);
  }

  /** Unlike `scrollIntoView`, this leaves the page where it is. */
  #scrollTo(span) {
    const [inner, outer] = [span, this.#text].map((node) => node.getBoundingClientRect());
    if (inner.top < outer.top || inner.bottom > outer.bottom) {
      this.#text.scrollTop += inner.top - outer.top - outer.height / 2;
    }
  }

  #move(event) {
    const [before, after] = [Math.max(this.selected - 1, 0), this.selected + 1];
    const index = {
      ArrowLeft: before,
      ArrowUp: before,
      ArrowRight: after,
      ArrowDown: after,
      Home: 0,
      End: this.tokens.length - 1,
    }[event.key];
    if (index === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.select(index);
  }
}
