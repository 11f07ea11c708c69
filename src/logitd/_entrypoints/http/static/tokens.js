// Tokens as the views use them, from either endpoint's logprobs.
//
// A token is `{name, logprob, top}`, where `top` maps names to logprobs, likeliest first, and holds
// the token itself. `isEnd` is set on an end-of-sequence token that ended a reply. A scored
// text's tokens also have their `measures` as fields.

export const MEASURES = ["entropy", "variance", "rank"];
export const ALTERNATIVES = 8;

const graphemes = new Intl.Segmenter();
const encoder = new TextEncoder();

function token(name, logprob, alternatives) {
  const top = new Map(alternatives.sort((a, b) => b[1] - a[1]));
  if (logprob !== null) top.set(name, logprob);
  return { name, logprob, top };
}

export function tokensOf({ logprobs }) {
  if (!logprobs) return [];
  if (logprobs.tokens) {
    const measures = MEASURES.filter((measure) => logprobs[measure]);
    return logprobs.tokens.map((name, i) => ({
      ...token(name, logprobs.token_logprobs[i], Object.entries(logprobs.top_logprobs?.[i] ?? {})),
      ...Object.fromEntries(measures.map((measure) => [measure, logprobs[measure][i]])),
    }));
  }
  return [...(logprobs.reasoning_content ?? []), ...(logprobs.content ?? [])].map((entry) =>
    token(
      entry.token,
      entry.logprob,
      entry.top_logprobs.map((top) => [top.token, top.logprob]),
    ),
  );
}

export const likeliest = ({ top }) => top.keys().next().value;

/** Whether `top` lists every token that had any chance. */
export const isWhole = ({ top }) => top.size < ALTERNATIVES;

/** 1 for the likeliest token. Past `ALTERNATIVES` it only says that the token is further down. */
export const rankOf = ({ top }, name) => [...top.keys()].indexOf(name) + 1;

export function bytesOf({ name, isEnd }) {
  if (isEnd || /^token_id:\d+$/.test(name)) return [];
  if (!/^bytes:(\\x[0-9a-f]{2})+$/.test(name)) return [...encoder.encode(name)];
  return name
    .split("\\x")
    .slice(1)
    .map((hex) => parseInt(hex, 16));
}

/** With `stream`, an unfinished last character is left out. Otherwise it is U+FFFD. */
function textOf(tokens, options) {
  const bytes = Uint8Array.from(tokens.flatMap(bytesOf));
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes, options);
}

function finishesCodePoint(before, after) {
  const isContinuation = bytesOf(after[0])[0] >> 6 === 0b10;
  return isContinuation && textOf(before, { stream: true }) !== textOf(before);
}

function finishesGrapheme(before, after) {
  const text = textOf(before);
  const grapheme = graphemes.segment(text + textOf(after)).containing(text.length);
  return grapheme !== undefined && grapheme.index < text.length;
}

function joined(runs, belongsWith) {
  const longer = [];
  for (const run of runs) {
    if (longer.length && belongsWith(longer.at(-1), run)) longer.at(-1).push(...run);
    else longer.push(run);
  }
  return longer;
}

/** Their summed logprob, or null if any has no score. */
function totalOf(tokens) {
  const isScored = tokens.every((token) => token.logprob !== null);
  return isScored ? tokens.reduce((sum, token) => sum + token.logprob, 0) : null;
}

/** Tokens that are shown as one whole. */
export function clusterOf(tokens, text = textOf(tokens)) {
  return { tokens, text, logprob: totalOf(tokens) };
}

/**
 * The shortest runs of tokens that split no character, as a reader counts characters: an emoji or
 * a letter with its accents is one.
 */
export function clustersOf(tokens) {
  const codePoints = joined(
    tokens.map((token) => [token]),
    finishesCodePoint,
  );
  return joined(codePoints, finishesGrapheme).map((tokens) => clusterOf(tokens));
}
