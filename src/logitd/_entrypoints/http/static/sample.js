// The Sample view: a streamed reply, and how each of its tokens was drawn.

import { COMPLETIONS } from "./api.js";
import { button } from "./dom.js";
import { numbers } from "./form.js";
import { counted, listed, percent, whole } from "./format.js";
import { Inspector, gap, standing } from "./inspector.js";
import { Panel } from "./panel.js";
import { branch } from "./pick.js";
import { Reply, generationRequest, processedOf, settingsOf } from "./reply.js";
import { Lookup } from "./result.js";
import { PENDING, shareColumn } from "./table.js";
import { isWhole, likeliest, rankOf, tokensOf } from "./tokens.js";

// The settings that reshape a distribution, in the server's order, and the values that do nothing.
const NEUTRAL = { top_k: 0, top_p: 1, min_p: 0, temperature: 1 };
const PICKED = { sign: "†", meaning: "picked by you" };

const redraw = () => panel.draw();
const inspector = new Inspector("Sampled tokens", redraw);
const counts = new Lookup(redraw);
const undoer = button({ class: "link beside", hidden: "" }, undo, "Undo pick");
inspector.passage.node.querySelector(".summary").after(undoer);

/** For each reply that a pick made, the one that it replaced. */
const replaced = new WeakMap();

const sampling = (values) => settingsOf(values, ...Object.keys(NEUTRAL), "max_tokens");

export const panel = new Panel("sampling", {
  nodes: inspector.nodes,
  request: (values) => generationRequest(values.prompt, values.chat, sampling(values)),
  async start(values, request, signal) {
    const reply = new Reply(panel, values, request);
    panel.show(reply);
    await reply.generate(signal);
    // The best lesson is a draw that passed over the favourite, where the settings cut others.
    const isUpset = (token) => rankOf(token, token.name) > 1;
    const isNarrow = (token) => processedOf(token) && isWhole(processedOf(token));
    inspector.suggest(reply, (token) => isUpset(token) && isNarrow(token), isUpset);
  },
  draw(reply) {
    const { tokens, request, opening, ending } = reply;
    const summary = [counted(tokens.length, "token"), `seed ${request.body.seed}`, ending];
    const markOf = (token) => token.isPicked && PICKED;
    const passage = {
      opening,
      markOf,
      isGrowing: !ending,
      summary: summary.filter(Boolean).join(" · "),
    };
    undoer.hidden = !replaced.has(reply);
    inspector.draw(reply, passage, (...token) => describe(reply, ...token));
  },
});

/** The reply on show stays until the server has accepted the one that replaces it. */
function pick(earlier, index, name, knownId) {
  panel.run(async (signal) => {
    const reply = await branch(panel, earlier, { index, name, knownId, sampling }, signal);
    const show = () => {
      replaced.set(reply, earlier);
      panel.show(reply);
      inspector.passage.focus();
    };
    if (reply.ending) show();
    else await reply.generate(signal, show);
  });
}

function undo() {
  const earlier = replaced.get(panel.result);
  inspector.passage.focus();
  panel.run(() => panel.show(earlier));
}

function shaping({ source }) {
  const { body } = source.request;
  const isNeutral = (name) =>
    (body[name] ?? NEUTRAL[name]) === NEUTRAL[name] || (name === "top_k" && body[name] === -1);
  const names = Object.keys(NEUTRAL).filter((name) => !isNeutral(name));
  return Object.fromEntries(names.map((name) => [name, body[name]]));
}

function describe(reply, token, index, logprobOf) {
  const drawn = drawsAt(reply, token, index);
  const columns = [processedColumn(token, logprobOf), drawn.column];
  return {
    why: [...standing(token), story(token)],
    names: processedOf(token)?.top.keys(),
    columns: columns.filter(Boolean),
    gaps: [token.source.gapAt(token), drawn.gap],
    tag: token.isPicked ? "picked" : "drawn",
    hint: "Pick another token to continue from it. The arrow keys move through the reply.",
    onPick: reply.hasIds && ((name, knownId) => pick(reply, index, name, knownId)),
  };
}

function processedColumn(token, logprobOf) {
  const [processed, settings] = [processedOf(token), shaping(token)];
  const applied = Object.keys(settings);
  const heading = applied.length ? `After ${listed(applied)}` : "As drawn from";
  if (!processed) return token.source.isExplaining && shareColumn(heading, () => PENDING, PENDING);
  if (isWhole(processed)) {
    return shareColumn(heading, (name) => processed.top.get(name) ?? "cut", "cut");
  }
  // Below the listed tokens, a figure can be worked out only if nothing was cut.
  const { temperature = 1, ...cuts } = settings;
  const leader = likeliest(token);
  const unlisted = (name) => {
    if (Object.keys(cuts).length || typeof logprobOf(name) !== "number") return "lower";
    return processed.top.get(leader) + (logprobOf(name) - logprobOf(leader)) / temperature;
  };
  return shareColumn(heading, (name) => processed.top.get(name) ?? unlisted(name));
}

/** Draws the token at `index` another `n` times, for a column of how often each name came up. */
function drawsAt(reply, token, index) {
  const { n } = reply.hasIds ? numbers(panel.form.values(), "n") : {};
  const { value: times, error } = counts.of([token, n], async (signal) => {
    if (n === undefined) return null;
    const draws = { ...shaping(token), seed: token.source.request.body.seed, n, aggregate: true };
    const body = { prompt: reply.idsBefore(index), max_tokens: 1, logprobs: 0, ...draws };
    const { choices } = await reply.ask({ route: COMPLETIONS, body }, signal);
    return new Map(choices.map((choice) => [tokensOf(choice)[0]?.name, choice.count]));
  });
  panel.form.fields.n.ariaInvalid = error?.param === "n" ? "true" : null;
  if (error) return { gap: gap("No draws were counted.", error, () => counts.forget()) };
  if (n === undefined) return {};
  const left = (names) => names.reduce((rest, name) => rest - (times.get(name) ?? 0), n);
  const column = {
    heading: `In ${counted(n, "draw")}`,
    kind: "number",
    cell: (name) => (times ? whole(times.get(name) ?? 0) : PENDING),
    rest: (names) => (times ? whole(left(names)) : PENDING),
  };
  return { column };
}

function story(token) {
  const processed = processedOf(token);
  if (token.isPicked) return "You picked it.";
  if (!token.source.ending) return "The settings’ effect comes when the reply ends.";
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
