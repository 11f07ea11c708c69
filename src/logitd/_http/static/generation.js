// Generating, for the Sample and Steer views.

import { CHAT, COMPLETIONS, send, stream } from "./api.js";
import { STOPPED } from "./panel.js";
import { ALTERNATIVES, tokensOf } from "./tokens.js";

const ENDINGS = {
  stop: "finished",
  length: "cut at max_tokens",
  content_filter: "cut by the content filter",
};

/** `prompt` is text or, if it is no chat message, token ids. */
export function generationRequest(prompt, chat, settings) {
  if (!chat) return { route: COMPLETIONS, body: { prompt, ...settings, logprobs: ALTERNATIVES } };
  const messages = [{ role: "user", content: prompt }];
  return { route: CHAT, body: { messages, ...settings, top_logprobs: ALTERNATIVES } };
}

/** The text that the reply goes on from. A chat reply stands alone. */
export const openingOf = ({ route, body }) => (route === CHAT ? "" : body.prompt);

/**
 * Passes each chunk's new tokens to `onTokens(tokens, chunk)`, then gives them all their
 * `processed` distribution. Returns how the reply ended, in words.
 */
export async function generate(request, signal, onTokens, { streamed = true } = {}) {
  const tokens = [];
  let ending = null;
  try {
    for await (const chunk of streamed ? stream(request, signal) : [send(request, signal)]) {
      const choice = chunk.choices[0] ?? {};
      const fresh = tokensOf(choice);
      tokens.push(...fresh);
      ending ??= choice.finish_reason;
      onTokens(fresh, chunk);
    }
  } catch (error) {
    if (signal.reason !== STOPPED || !tokens.length) throw error;
    // What was drawn so far is still worth explaining.
    const body = { ...request.body, max_tokens: tokens.length };
    explain(tokens, await send(processed({ ...request, body })));
    return "stopped";
  }
  if (tokens.length) explain(tokens, await send(processed(request), signal));
  return ENDINGS[ending] ?? ending;
}

/** A reply has one kind of logprob. The same seed draws the same tokens again, from the cache. */
const processed = ({ route, body }) => ({ route, body: { ...body, logprobs_mode: "processed" } });

function explain(tokens, reply) {
  for (const [index, twin] of tokensOf(reply.choices[0]).entries()) {
    // Only the cpu backend promises the same draws.
    if (twin.name !== tokens[index]?.name) return;
    tokens[index].processed = twin;
  }
}
