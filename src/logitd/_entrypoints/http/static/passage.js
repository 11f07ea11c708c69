// Shaded running text, in which one cluster of tokens is selected by pointer or by arrow keys.

import { element, say } from "./dom.js";
import { entropy, percent, shaded, spelled, surprisal } from "./format.js";
import { clustersOf } from "./tokens.js";

const SCALE = [2, 10, 100, 1000, 10000];
const ENTROPY_SCALE = [1, 4, 7, 10, 13];
let serial = 0;

function legend(byEntropy) {
  const chance = (odds) => element("span", { class: `token one-in-${odds}` }, `${100 / odds}%`);
  if (!byEntropy) return ["Probability", ...SCALE.map(chance)];
  const sample = (bits) => {
    const span = element("span", { class: "token" }, String(bits));
    span.style.setProperty("--bits", bits);
    return span;
  };
  return ["Entropy in bits", ...ENTROPY_SCALE.map(sample)];
}

function spoken({ tokens, text, logprob, word }) {
  if (word) return `${spelled(word)}, ${surprisal(logprob)}`;
  if (tokens.length > 1) return `${spelled(text)}, ${tokens.length} tokens, ${surprisal(logprob)}`;
  const chance = logprob === null ? "not scored" : percent(Math.exp(logprob));
  return `${spelled(tokens[0].name)}, ${tokens[0].isEnd ? "end token, " : ""}${chance}`;
}

export class Passage {
  /** The tokens on show, and their clusters, which gain `start`, `label`, `space` and `span`. */
  #tokens = [];
  #clusters = [];
  #selected = undefined;
  #words = null;
  #byEntropy = false;
  #isFollowing = true;
  #lastTop = 0;
  #opening = element("span", { class: "prompt", "aria-hidden": "true" });
  #summary = element("span", { class: "summary", role: "status" });
  #legend = element("span", { class: "legend" }, ...legend(false));
  #text;
  #onSelect;

  /** `onSelect(index)` is given a cluster's first token. */
  constructor(label, onSelect) {
    this.#onSelect = onSelect;
    const listbox = { role: "listbox", "aria-label": label, "aria-orientation": "horizontal" };
    const attributes = { class: "passage", dir: "auto", tabindex: "0", ...listbox };
    this.#text = element("div", attributes, this.#opening);
    const caption = element("div", { class: "caption" }, this.#summary, this.#legend);
    this.node = element("div", { class: "card" }, this.#text, caption);
    this.#text.addEventListener("click", ({ target }) => {
      this.#choose(this.#clusters.find(({ span }) => span === target));
    });
    this.#text.addEventListener("keydown", (event) => this.#move(event));
  }

  /**
   * `opening` is unshaded text before the tokens. `markOf(token, index)` may give `{sign, meaning}`.
   * While the text `isGrowing`, the box follows its end, and with `holdsStill` keeps its height.
   * `words` are clusters to show in place of characters, and `byEntropy` changes the shade.
   */
  draw({ tokens, selected }, options) {
    const { opening = "", summary, markOf, isGrowing, holdsStill, isSource = false } = options;
    const box = this.#text;
    if (tokens[0] !== this.#tokens[0] || this.#isAtEnd()) this.#isFollowing = true;
    else if (box.scrollTop < this.#lastTop) this.#isFollowing = false;
    box.style.height = isGrowing && holdsStill ? `${box.getBoundingClientRect().height}px` : "";
    box.classList.toggle("source", isSource);
    say(this.#opening, opening);
    const hasGrown = tokens.length !== this.#tokens.length || tokens[0] !== this.#tokens[0];
    this.#restyle(options);
    this.#drawTokens(tokens);
    if (markOf) this.#drawMarks(markOf);
    if (hasGrown && this.#isFollowing) box.scrollTop = box.scrollHeight;
    this.#lastTop = box.scrollTop;
    this.#drawSelection(this.clusterAt(selected));
    this.#summary.ariaLive = isGrowing ? "off" : "polite";
    say(this.#summary, summary);
  }

  clusterAt(index) {
    return index < 0 ? undefined : this.#clusters.findLast(({ start }) => start <= index);
  }

  /** The index of the first token that needs no scrolling to see. */
  firstInView() {
    const { top } = this.#text.getBoundingClientRect();
    return this.#clusters.find(({ span }) => span.getBoundingClientRect().top >= top)?.start ?? 0;
  }

  focus() {
    this.#text.focus();
  }

  #isAtEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.#text;
    return scrollHeight - scrollTop - clientHeight < 4;
  }

  /** Forgets all that was drawn in another style. */
  #restyle({ words = null, byEntropy = false }) {
    if (words === this.#words && byEntropy === this.#byEntropy) return;
    [this.#words, this.#byEntropy, this.#tokens] = [words, byEntropy, []];
    this.#clusters.splice(0).forEach(removeCluster);
    this.node.classList.toggle("by-entropy", byEntropy);
    this.#legend.replaceChildren(...legend(byEntropy));
  }

  /** A cluster that stays the same keeps its element. */
  #drawTokens(tokens) {
    let same = 0;
    while (same < tokens.length && tokens[same] === this.#tokens[same]) same++;
    if (same === tokens.length && same === this.#tokens.length) return;
    // A new byte can finish an accent, which then joins the cluster before its own.
    const first = Math.max(this.#clusters.findLastIndex(({ start }) => start < same) - 1, 0);
    const unsure = this.#clusters.splice(first);
    let start = unsure[0]?.start ?? 0;
    const fresh = this.#words ?? clustersOf(tokens.slice(start));
    const isSame = (old, { tokens }) =>
      old?.tokens.length === tokens.length && old.tokens.every((token, i) => token === tokens[i]);
    for (const cluster of fresh) {
      if (isSame(unsure[0], cluster)) {
        this.#clusters.push(unsure.shift());
      } else {
        unsure.splice(0).forEach(removeCluster);
        this.#append(cluster, start);
      }
      start += cluster.tokens.length;
    }
    unsure.forEach(removeCluster);
    this.#tokens = [...tokens];
  }

  #append(cluster, start) {
    const [text, span] = shaded(cluster, this.#byEntropy);
    const nats = this.#byEntropy ? cluster.tokens[0].entropy : null;
    const label = spoken(cluster) + (nats === null ? "" : `, entropy ${entropy(nats)}`);
    const space = new Text(text);
    Object.assign(span, { id: `token-${serial++}`, role: "option", ariaLabel: label });
    this.#clusters.push({ ...cluster, start, label, space, span });
    this.#text.append(space, span);
  }

  #drawMarks(markOf) {
    for (const { tokens, start, label, span } of this.#clusters) {
      const mark = tokens.map((token, i) => markOf(token, start + i)).find(Boolean);
      const marked = mark ? `${label}, ${mark.meaning}` : label;
      if (span.ariaLabel === marked) continue;
      span.ariaLabel = marked;
      span.dataset.sign = mark?.sign ?? "";
      span.classList.toggle("marked", Boolean(mark));
    }
  }

  #drawSelection(cluster) {
    if (cluster === this.#selected) return;
    this.#selected?.span.removeAttribute("aria-selected");
    this.#selected = cluster;
    this.#text.removeAttribute("aria-activedescendant");
    if (!cluster) return;
    cluster.span.setAttribute("aria-selected", "true");
    this.#text.setAttribute("aria-activedescendant", cluster.span.id);
    // Unlike `scrollIntoView`, this leaves the page where it is.
    const [inner, outer] = [cluster.span, this.#text].map((node) => node.getBoundingClientRect());
    if (inner.top < outer.top || inner.bottom > outer.bottom) {
      this.#text.scrollTop += inner.top - outer.top - outer.height / 2;
    }
  }

  #choose(cluster) {
    if (cluster) this.#onSelect(cluster.start);
  }

  #move(event) {
    const current = this.#clusters.indexOf(this.#selected);
    const [before, after] = [Math.max(current - 1, 0), current + 1];
    const [left, right] = this.#text.matches(":dir(rtl)") ? [after, before] : [before, after];
    const index = {
      ArrowLeft: left,
      ArrowUp: before,
      ArrowRight: right,
      ArrowDown: after,
      Home: 0,
      End: this.#clusters.length - 1,
    }[event.key];
    if (index === undefined || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#choose(this.#clusters[index]);
  }
}

function removeCluster({ space, span }) {
  space.remove();
  span.remove();
}
