// Going on from a token that the user picks in place of the one that was drawn.

import { COMPLETIONS, Failure } from "./api.js";
import { Reply, generationRequest } from "./reply.js";
import { rankOf, tokensOf } from "./tokens.js";

/**
 * A reply that has the token `name` at `index`, and is yet to draw what follows, under the
 * settings that `sampling(values)` reads from the form.
 * `knownId` is that token's id, if the caller has it.
 */
export async function branch(panel, earlier, { index, name, knownId, sampling }, signal) {
  const old = earlier.tokens[index];
  // Every token that has stood here stays in the table, however far down it ranks.
  const ids = new Map(old.ids).set(old.name, earlier.ids[index]);
  const wanted = { name, id: knownId ?? ids.get(name), rank: rankOf(old, name) };
  const { id, logprob, isEnd } = await identify(earlier, index, wanted, signal);

  const { prompt, chat } = earlier.values;
  const values = { ...panel.form.values(), prompt, chat };
  const history = [...earlier.idsBefore(index), id];
  const reply = isEnd
    ? new Reply(panel, earlier.values, earlier.request)
    : new Reply(panel, values, await generationRequest(history, false, sampling(values)));
  const top = new Map(old.top).set(name, logprob);
  reply.branchFrom(earlier, index, { ...old, name, logprob, top, ids, isEnd, isPicked: true }, id);
  if (isEnd) reply.ending = "ended by your pick";
  return reply;
}

/**
 * Alternatives come as names, and tokenising a name need not give the token back. A beam search of
 * one step lists the likeliest tokens with their ids. Drawing a token also shows if it is an end.
 */
async function identify(reply, index, { name, id, rank }, signal) {
  const way =
    id === undefined
      ? { use_beam_search: true, n: rank }
      : { logit_bias: { [id]: 100 }, temperature: 0 };
  const shared = { max_tokens: 1, logprobs: 0, return_token_ids: true };
  const body = { prompt: reply.idsBefore(index), ...way, ...shared };
  const { choices } = await reply.ask({ route: COMPLETIONS, body }, signal);
  const choice = choices.find((choice) => tokensOf(choice)[0]?.name === name);
  if (!choice) throw new Failure("Cannot continue", "The server never generates that token.");
  const [{ logprob }] = tokensOf(choice);
  return { id: choice.token_ids[0], logprob, isEnd: choice.finish_reason === "stop" };
}
