// Tokens as the views use them, from either endpoint's logprobs.
//
// A token is `{name, logprob, top}`, where `top` maps names to logprobs, likeliest first, and holds
// the token itself. A generated one later gains `processed`, a token of the same form.

export const ALTERNATIVES = 8;

function token(name, logprob, alternatives) {
  const top = new Map([...alternatives].sort((a, b) => b[1] - a[1]));
  if (logprob !== null) top.set(name, logprob);
  return { name, logprob, top };
}

export function tokensOf({ logprobs }) {
  if (!logprobs) return [];
  if (logprobs.tokens) {
    return logprobs.tokens.map((name, i) =>
      token(name, logprobs.token_logprobs[i], Object.entries(logprobs.top_logprobs?.[i] ?? {})),
    );
  }
  return [...(logprobs.reasoning_content ?? []), ...(logprobs.content ?? [])].map((entry) =>
    token(entry.token, entry.logprob, entry.top_logprobs.map((top) => [top.token, top.logprob])),
  );
}

export const likeliest = ({ top }) => top.keys().next().value;

/** Whether `top` lists every token that had any chance. */
export const isWhole = ({ top }) => top.size < ALTERNATIVES;

/** 1 for the likeliest token. Past `ALTERNATIVES` it only says that the token is further down. */
export const rankOf = ({ top }, name) => [...top.keys()].indexOf(name) + 1;

/** Returns a function from each next name to its text. A split character goes to its last piece. */
export function textDecoder() {
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  return (name) => {
    if (/^bytes:(\\x[0-9a-f]{2})+$/.test(name)) {
      const bytes = name.split("\\x").slice(1).map((hex) => parseInt(hex, 16));
      return decoder.decode(Uint8Array.from(bytes), { stream: true });
    }
    return decoder.decode() + (/^token_id:\d+$/.test(name) ? "" : name);
  };
}
