// A scored text's words, split as `logitd score --by word` splits them. Offsets count code points.

import { clusterOf } from "./tokens.js";

// Python's whitespace, which is not JavaScript's `\s`.
const SPACE = /[\p{White_Space}\x1c-\x1f]/u;

/**
 * Each word is `{word, start, end, tokens}`. A token belongs to the word that it starts in, or else
 * to the next, if there is one.
 */
export function wordsOf(text, tokens) {
  const words = [];
  for (const [at, character] of [...text].entries()) {
    if (SPACE.test(character)) continue;
    if (words.at(-1)?.end !== at) words.push({ word: "", start: at, end: at, tokens: [] });
    words.at(-1).word += character;
    words.at(-1).end++;
  }
  let owner = 0;
  for (const token of tokens) {
    while (words[owner]?.end <= token.start) owner++;
    words[owner]?.tokens.push(token);
  }
  return words;
}

/** The text after offset `from` as clusters: one for each word's tokens, and one for any left. */
export function wordClusters(text, tokens, from) {
  const runs = wordsOf(text, tokens).map((word) => word.tokens);
  const filled = [...runs, tokens.slice(runs.flat().length)].filter((run) => run.length);
  const characters = [...text];
  const starts = filled.map((run, i) => (i ? run[0].start : from));
  return filled.map((run, i) =>
    clusterOf(run, characters.slice(starts[i], starts[i + 1]).join("")),
  );
}
