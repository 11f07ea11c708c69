// How numbers and tokens are shown.

import { element } from "./dom.js";

const INVISIBLE = /[\p{C}\p{Z}]/gu;
const STAND_INS = { " ": "␣", "\n": "\\n", "\r": "\\r", "\t": "\\t" };

export function percent(probability) {
  const value = probability * 100;
  if (value === 0 || value >= 100) return `${Math.round(value)}%`;
  if (value < 0.001) return "<0.001%";
  if (value > 99.9) return ">99.9%";
  return `${value >= 1 ? value.toFixed(1) : value.toPrecision(value >= 0.1 ? 2 : 1)}%`;
}

export const bits = (logprob) => Math.max(0, -logprob / Math.LN2);

export const whole = (number) => number.toLocaleString("en");

export const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;

export const listed = (parts) => new Intl.ListFormat("en-GB").format(parts);

/** A token's name, with its spaces and control characters made visible. */
export function spelled(name) {
  return name.replace(
    INVISIBLE,
    (character) => STAND_INS[character] ?? `\\u{${character.codePointAt(0).toString(16)}}`,
  );
}

export const tokenName = (name) => element("span", { class: "name" }, spelled(name));

/** The inverse of `spelled`, for the stand-ins that can be typed. */
export const unspelled = (text) =>
  Object.entries(STAND_INS).reduce((rest, [real, shown]) => rest.replaceAll(shown, real), text);

export const surprisal = (logprob) =>
  logprob === null ? "not scored" : `${bits(logprob).toFixed(1)} bits`;

export const entropy = (nats) => `${bits(-nats).toFixed(1)} bits`;

function kindOf(tokens, text) {
  if (tokens[0].isEnd) return "token end";
  if (/^\r?\n/.test(text)) return "token breaks";
  return /^\p{C}+$/u.test(text) ? "token unseen" : "token";
}

/**
 * A cluster as running text, as `[space, span]`, shaded by its surprisal or by the entropy where it
 * starts. A word's leading whitespace stays outside the span, where a line can break without
 * leaving a sliver of shade behind.
 */
export function shaded({ tokens, text, logprob }, byEntropy = false) {
  const [space] = text.match(/^\s+(?=\S)/) ?? [""];
  const rest = text.slice(space.length);
  const span = element("span", { class: kindOf(tokens, rest) }, rest);
  span.style.setProperty("--bits", bits(byEntropy ? -(tokens[0].entropy ?? 0) : logprob).toFixed(2));
  return [space, span];
}

/** A percentage and its bar. */
export function share(probability, { isEstimate = false } = {}) {
  const figure = percent(probability).replace(/^(?=\d)/, isEstimate ? "≈ " : "");
  const bar = element("span", { class: "bar" });
  bar.style.setProperty("--share", probability.toFixed(4));
  return element("span", { class: "share" }, element("span", {}, figure), bar);
}

/** Stands in a column of shares where there is no figure. */
export const noShare = (text) =>
  element("span", { class: "share faint" }, element("span", {}, text));
