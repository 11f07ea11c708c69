// The Sample view: a streamed reply, and how each of its tokens was drawn.

import { COMPLETIONS, Failure, send } from "./api.js";
import { counted, listed, percent, whole } from "./format.js";
import { generate, generationRequest, openingOf } from "./generation.js";
import { Inspector, shareColumn, standing } from "./inspector.js";
import { Panel } from "./panel.js";
import { Passage } from "./passage.js";
import { ALTERNATIVES, isWhole, likeliest, rankOf, tokensOf } from "./tokens.js";

// The settings that reshape a distribution, in the server's order, and the values that do nothing.
const NEUTRAL = { top_k: 0, top_p: 1, min_p: 0, temperature: 1 };

const inspector = new Inspector();
const passage = new Passage("Sampled tokens", inspect);
const panel = new Panel("sampling", { request, show, result: [passage.node, inspector.node] });

/** What is on show: `{opening, promptIds, ids, request}`, the last being the latest one sent. */
let reply = null;
let counting = new AbortController();

export function openSample() {
  panel.fields.n.addEventListener("change", () => passage.select(passage.selected));
  panel.submit();
}

function settings() {
  const given = panel.numbers(...Object.keys(NEUTRAL), "max_tokens");
  return { ...given, seed: panel.seed(), return_token_ids: true };
}

function request() {
  return generationRequest(panel.fields.prompt.value, panel.fields.chat.checked, settings());
}

async function show(request, signal) {
  restart({ opening: openingOf(request), promptIds: null, ids: [], request }, []);
  if (!(await extend(signal))) return;
  // The best lesson is a draw that passed over the favourite, where the settings cut others.
  const isUpset = (token) => rankOf(token, token.name) > 1;
  const isInstructive = (token) => isUpset(token) && token.processed && isWhole(token.processed);
  const instructive = passage.tokens.findIndex(isInstructive);
  passage.suggest(instructive < 0 ? passage.tokens.findIndex(isUpset) : instructive);
}

function restart(next, tokens) {
  reply = next;
  panel.sent = reply.request;
  counting.abort();
  inspector.clear();
  passage.reset(reply.opening);
  passage.append(tokens);
  tokens.forEach((token, index) => token.picked && passage.mark(index, "picked by you"));
}

/** Streams the reply's request onto the passage. Returns whether that reply is still on show. */
async function extend(signal) {
  const mine = reply;
  const { body } = mine.request;
  const ending = await generate(mine.request, signal, (tokens, { choices: [choice] }) => {
    mine.promptIds ??= choice?.prompt_token_ids;
    mine.ids.push(...(choice?.token_ids ?? []));
    passage.append(tokens.map((token) => Object.assign(token, { settings: body })));
    panel.reveal();
  });
  if (reply !== mine) return false;
  passage.summarise(`${counted(passage.tokens.length, "token")} · seed ${body.seed} · ${ending}`);
  return true;
}

const idsBefore = (index) => [...reply.promptIds, ...reply.ids.slice(0, index)];

function shaping(token) {
  const isActive = (name) => (token.settings[name] ?? NEUTRAL[name]) !== NEUTRAL[name];
  const names = Object.keys(NEUTRAL).filter(isActive);
  return Object.fromEntries(names.map((name) => [name, token.settings[name]]));
}

function inspect(token, index) {
  counting.abort();
  counting = new AbortController();
  const { signal } = counting;
  // A remote engine may not return ids, and without them there is no exact place to go on from.
  const { n } = reply.promptIds ? panel.numbers("n") : {};
  const render = (counts) => inspector.show(token, details(token, index, n, counts));
  render(null);
  if (n === undefined) return;
  count(token, index, n, signal).then(render, (error) => signal.aborted || panel.fail(error));
}

/** Draws the token at `index` another `n` times. Returns how often each name came up. */
async function count(token, index, n, signal) {
  const draws = { ...shaping(token), seed: token.settings.seed, n, aggregate: true };
  const body = { prompt: idsBefore(index), max_tokens: 1, logprobs: 0, ...draws };
  const { choices } = await send({ route: COMPLETIONS, body }, signal);
  return new Map(choices.map((choice) => [tokensOf(choice)[0]?.name, choice.count]));
}

function details(token, index, n, counts) {
  const columns = [shareColumn("Model’s probability", token, "0%")];
  const applied = Object.keys(shaping(token));
  if (token.processed) {
    const heading = applied.length ? `After ${listed(applied)}` : "As drawn from";
    columns.push(shareColumn(heading, token.processed, "cut"));
  }
  if (n !== undefined) columns.push(countColumn(n, counts));
  return {
    why: [...standing(token), story(token)],
    columns,
    tag: token.picked ? "picked" : "drawn",
    hint: "Pick another token to continue from it. The arrow keys move through the reply.",
    onPick: reply.promptIds && ((name) => panel.run((signal) => branch(index, name, signal))),
  };
}

function countColumn(n, counts) {
  const times = (name) => counts.get(name) ?? 0;
  const left = (names) => names.reduce((rest, name) => rest - times(name), n);
  return {
    heading: `In ${counted(n, "draw")}`,
    kind: "number",
    cell: (name) => (counts ? whole(times(name)) : "…"),
    rest: (names) => (counts ? whole(left(names)) : "…"),
  };
}

function story(token) {
  const { processed } = token;
  if (token.picked) return "You picked it.";
  if (!processed) return "";
  const applied = Object.entries(shaping(token)).map((setting) => setting.join(" "));
  const luck = likeliest(token) === token.name ? "The draw" : "By chance, the draw";
  if (!applied.length) return `No setting changed that. ${luck} fell on it.`;
  const left = isWhole(processed) ? processed.top.size : null;
  if (left === 1) return `After ${listed(applied)} it was the only token left.`;
  const chance = percent(Math.exp(processed.logprob));
  const among = left ? ` among the ${left} tokens left` : "";
  return `After ${listed(applied)} it had ${chance}${among}. ${luck} fell on it.`;
}

/** Puts the alternative `name` at `index`, and samples on from there. */
async function branch(index, name, signal) {
  const before = idsBefore(index);
  const old = passage.tokens[index];
  // The drawn token stays in the table after a pick, however far down it ranks.
  const drawn = old.drawn ?? { name: old.name, id: reply.ids[index] };
  const rank = rankOf(old, name);
  const isFarDown = name === drawn.name && rank > ALTERNATIVES;
  const { id, ends } = isFarDown ? drawn : await identify(before, name, rank, signal);
  const picked = { ...old, name, logprob: old.top.get(name), drawn, picked: true };
  const request = generationRequest([...before, id], false, settings());
  const ids = [...reply.ids.slice(0, index), id];
  restart({ ...reply, ids, request }, [...passage.tokens.slice(0, index), picked]);
  passage.focus();
  passage.select(index);
  if (ends) passage.summarise(`${counted(ids.length, "token")} · ended by your pick`);
  else if (await extend(signal)) passage.suggest(index);
}

/**
 * Alternatives come as names, and tokenising a name need not give the token back. A beam search of
 * one step lists the likeliest tokens with their ids.
 */
async function identify(prompt, name, rank, signal) {
  const beam = { use_beam_search: true, n: rank, max_tokens: 1 };
  const body = { prompt, ...beam, logprobs: 0, return_token_ids: true };
  const { choices } = await send({ route: COMPLETIONS, body }, signal);
  const choice = choices.find((choice) => tokensOf(choice)[0]?.name === name);
  if (!choice) throw new Failure("Cannot continue", "The server never generates that token.");
  return { id: choice.token_ids[0], ends: choice.finish_reason !== "length" };
}
