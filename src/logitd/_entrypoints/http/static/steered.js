// A reply under a grammar or a program, and what its figures prove that the steering did.

import { Reply, processedOf } from "./reply.js";
import { ALTERNATIVES, bytesOf, isWhole, likeliest, rankOf, tokensOf } from "./tokens.js";

/** In nats: far above rounding, and far below any edit that matters. */
const TOLERANCE = 0.01;

export class SteeredReply extends Reply {
  /** `{index, name}` of the first token that the same seed draws otherwise without the program. */
  departure = null;

  get temperature() {
    return this.request.body.temperature ?? 1;
  }

  /**
   * A program that backs out of a token leaves no trace of it in the reply. But one that does
   * nothing changes no draw, so the first difference from a run without it is its doing.
   */
  async compare(signal) {
    if (this.program) {
      const { sampler_wasm, sampler_args, ...plain } = this.request.body;
      const body = { ...plain, max_tokens: this.tokens.length, ignore_eos: true };
      const unsteered = tokensOf((await this.ask({ ...this.request, body }, signal)).choices[0]);
      const index = unsteered.findIndex(({ name }, i) => name !== this.tokens[i].name);
      this.departure = index < 0 ? null : { index, name: unsteered[index].name };
    }
    await super.compare(signal);
  }

  /**
   * Null, or one of:
   * - overruled: another token was likeliest after steering;
   * - respelled: the same, but the first choice spells the text that followed;
   * - diverted: the first choice stood, and yet the program changed the draw;
   * - edited: the program changed the odds of other tokens.
   */
  verdictAt(index) {
    const token = this.tokens[index];
    const processed = processedOf(token);
    if (!processed) return null;
    if (likeliest(processed) !== likeliest(token)) {
      return this.#isOtherSplit(index, likeliest(token)) ? "respelled" : "overruled";
    }
    if (index === this.departure?.index) return "diverted";
    return this.program && this.#isEdited(token, processed) ? "edited" : null;
  }

  /** The word for a token that the processed distribution does not list. */
  absenceAt(index, name) {
    const token = this.tokens[index];
    const processed = processedOf(token);
    const place = (name) => {
      const rank = rankOf(token, name);
      return rank && rank <= ALTERNATIVES ? rank : Infinity;
    };
    // A grammar keeps the order of what it allows. A program can push a token off the list.
    const outranksASurvivor =
      !this.program && [...processed.top.keys()].some((it) => place(name) < place(it));
    if (this.temperature === 0 && !outranksASurvivor) return "0%";
    if (!outranksASurvivor && !isWhole(processed)) return "lower";
    if (this.#isOtherSplit(index, name)) return "other split";
    return this.#runsPastTheCut(index, name) ? "not offered" : "ruled out";
  }

  /** Where a grammar leaves one text, only the tokenizer's own first token of it is offered. */
  #isOtherSplit(index, name) {
    const bytes = bytesOf({ name });
    return this.#agreement(index, bytes) === bytes.length && bytes.length > 0;
  }

  /** Whether the token fits as far as the reply goes, so that it may be another split too. */
  #runsPastTheCut(index, name) {
    const agreed = this.#agreement(index, bytesOf({ name }));
    return this.finishReason !== "stop" && agreed === this.#bytesFrom(index, agreed + 1).length;
  }

  /** How many of `bytes` the text from `index` starts with. For a program, which may ban any, -1. */
  #agreement(index, bytes) {
    if (this.program) return -1;
    const text = this.#bytesFrom(index, bytes.length);
    const differs = bytes.findIndex((byte, i) => byte !== text[i]);
    return differs < 0 ? bytes.length : differs;
  }

  /** At least `count` bytes, if the reply has them. */
  #bytesFrom(index, count) {
    return this.tokens.slice(index, index + count).flatMap(bytesOf);
  }

  /** Temperature alone keeps the listed tokens, and scales the gaps between their logprobs. */
  #isEdited(token, processed) {
    if (this.temperature === 0) return false;
    const leader = likeliest(token);
    const behind = ({ top }, name) => top.get(leader) - (top.get(name) ?? -Infinity);
    // A token with no text is never drawn, with a program or without.
    const names = [...token.top.keys()].filter((name) => bytesOf({ name }).length);
    const shift = (name) => behind(processed, name) * this.temperature - behind(token, name);
    return names.some((name) => Math.abs(shift(name)) > TOLERANCE);
  }
}
