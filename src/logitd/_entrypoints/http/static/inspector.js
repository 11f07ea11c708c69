// A passage and its selected token: a sentence on why, and what else could have stood there.

import { AddedTokens } from "./added.js";
import { button, element, say } from "./dom.js";
import { counted, percent, spelled, surprisal, tokenName } from "./format.js";
import { Passage } from "./passage.js";
import { Alternatives, PENDING, shareColumn } from "./table.js";
import { ALTERNATIVES, likeliest, rankOf } from "./tokens.js";

const ORDINALS = ["first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth"];

/** The start of a sentence: where the token stood with the model. */
export function standing(token) {
  const rank = rankOf(token, token.name);
  const place =
    rank > ALTERNATIVES
      ? `outside the model’s top ${ALTERNATIVES}`
      : `the model’s ${ORDINALS[rank - 1]} choice`;
  const role = token.isEnd ? ", the end token," : "";
  return [tokenName(token.name), `${role} was ${place}, at ${percent(Math.exp(token.logprob))}. `];
}

/** The model's first choice and its probability, to go inside a sentence. */
export function favourite(token) {
  const name = likeliest(token);
  return [tokenName(name), ` (${percent(Math.exp(token.top.get(name)))})`];
}

/** Why some figures are missing. `retry()` asks for them again. */
export function gap(what, error, retry) {
  if (!error) return null;
  const isMistake = error.status === 400;
  return { text: `${what} ${error.message}`, isMistake, retry: error.mayPass && retry };
}

export class Inspector {
  #result = null;
  #cluster = null;
  #redraw;
  #added;
  #table = new Alternatives();
  #pieces = element("div", { class: "pieces", role: "group", "aria-label": "Tokens of this text" });
  #why = element("p", { class: "why", "aria-live": "polite" });
  #gaps = element("div", { class: "gaps", role: "status" });
  #retries = [];
  #hint = element("small");
  #details;

  /** `redraw()` must draw the panel. */
  constructor(label, redraw) {
    this.#redraw = redraw;
    this.#added = new AddedTokens(redraw);
    this.passage = new Passage(label, (index) => this.#select(index));
    const parts = [this.#pieces, this.#why, this.#table.node, this.#gaps, this.#added.node];
    this.#details = element("div", { class: "inspector" }, ...parts, this.#hint);
    this.nodes = [this.passage.node, this.#details];
  }

  /**
   * `options` are the passage's. `describe(token, index, logprobOf)` gives the selected token's
   * `{why, tag, hint}`, and may add `columns`, more `names`, `gaps` and `onPick(name, knownId)`.
   */
  draw(result, options, describe) {
    this.#result = result;
    // A growing passage would push the table out from under the pointer.
    this.passage.draw(result, { ...options, holdsStill: this.#details.matches(":hover") });
    const token = result.tokens[result.selected];
    this.#details.hidden = !token;
    if (!token) return;
    this.#drawPieces(this.passage.clusterAt(result.selected), token);
    this.#table.node.hidden = this.#added.node.hidden = token.logprob === null;
    if (token.logprob !== null) return this.#drawToken(token, result.selected, describe);
    say(this.#why, tokenName(token.name), " has no score, as nothing comes before it.");
    this.#drawGaps([]);
    say(this.#hint);
  }

  /** Selects the first token in view that passes the earliest of `tests`, unless one is selected. */
  suggest(result, ...tests) {
    this.#redraw();
    if (result.selected >= 0) return;
    const first = result === this.#result ? this.passage.firstInView() : 0;
    const find = (test) => result.tokens.findIndex((token, i) => i >= first && test(token, i));
    result.selected = tests.map(find).find((index) => index >= 0) ?? first;
  }

  #select(index) {
    this.#result.selected = index;
    this.#redraw();
  }

  #drawToken(token, index, describe) {
    const added = this.#added.at(this.#result, index);
    const unknown = added.error ? "–" : PENDING;
    const logprobOf = (name) =>
      token.top.get(name) ??
      (added.ids.has(name) ? (added.logprobs?.get(name) ?? unknown) : "lower");
    const about = describe(token, index, logprobOf);
    const { columns = [], names = [], gaps = [], onPick } = about;
    say(this.#why, ...about.why);
    say(this.#hint, about.hint);
    this.#table.draw(token, {
      names: [...new Set([...token.top.keys(), ...names, ...added.ids.keys()])],
      added: added.ids,
      columns: [shareColumn("Model’s probability", logprobOf), ...columns],
      tag: about.tag,
      onPick: onPick && ((name) => onPick(name, added.ids.get(name))),
      onRemove: (name) => this.#added.remove(name),
    });
    this.#drawGaps([...gaps, gap("The added tokens have no figures.", added.error, added.retry)]);
  }

  #drawGaps(gaps) {
    const given = gaps.filter(Boolean);
    this.#retries = given.map(({ retry }) => retry);
    const line = ({ text, isMistake, retry }, index) => {
      const again = () => {
        this.passage.focus();
        this.#retries[index]();
        this.#redraw();
      };
      const retrier = retry && button({ class: "link" }, again, "Try again");
      const kind = isMistake ? { class: "error card", role: "alert" } : { class: "warning card" };
      return element("p", kind, `${text} `, retrier);
    };
    say(this.#gaps, ...given.map(line));
  }

  /** Opens a word, or a cluster of several tokens, into a button for each. */
  #drawPieces(cluster, selected) {
    const { tokens, text, logprob, start, word } = cluster;
    this.#pieces.hidden = tokens.length === 1 && !word;
    if (cluster !== this.#cluster) {
      this.#cluster = cluster;
      const piece = ({ name, logprob }, i) =>
        button(
          {},
          () => this.#select(start + i),
          element("code", {}, spelled(name)),
          " ",
          element("span", { class: "faint" }, surprisal(logprob)),
        );
      const total = logprob === null ? "" : `, ${surprisal(logprob)} together`;
      const lead = word
        ? ` has ${surprisal(logprob)} of surprisal, in ${counted(tokens.length, "token")}:`
        : ` is ${tokens.length} tokens${total}:`;
      const heading = element("span", {}, element("bdi", { class: "whole" }, text.trim()), lead);
      this.#pieces.replaceChildren(...(this.#pieces.hidden ? [] : [heading, ...tokens.map(piece)]));
    }
    for (const [i, node] of this.#pieces.querySelectorAll("button").entries()) {
      node.ariaPressed = tokens[i] === selected;
    }
  }
}
