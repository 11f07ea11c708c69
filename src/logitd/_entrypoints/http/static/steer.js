// The Steer view: a reply under a grammar or a program, and where the model was overruled.

import { Failure } from "./api.js";
import { element, say } from "./dom.js";
import { counted, percent, tokenName } from "./format.js";
import { Inspector, favourite, standing } from "./inspector.js";
import { Panel } from "./panel.js";
import { generationRequest, processedOf, settingsOf } from "./reply.js";
import { SteeredReply } from "./steered.js";
import { PENDING, shareColumn } from "./table.js";
import { ALTERNATIVES, isWhole, rankOf } from "./tokens.js";

export const NOUNS = {
  json_schema: "the schema",
  regex: "the pattern",
  grammar: "the grammar",
  sampler_wasm: "the program",
};
const OVERRULED = { sign: "†", meaning: "overruled" };
const MARKS = {
  overruled: OVERRULED,
  diverted: OVERRULED,
  respelled: { sign: "‡", meaning: "respelled" },
  edited: { sign: "‡", meaning: "edited" },
};

const inspector = new Inspector("Steered tokens", () => panel.draw());
const programOutput = element("div", { class: "program stack" });

export const panel = new Panel("steering", {
  nodes: [...inspector.nodes, programOutput],
  async request(values) {
    const settings = {
      ...settingsOf(values, "temperature", "max_tokens"),
      ...(await steering(values)),
    };
    return generationRequest(values.prompt, values.chat, settings);
  },
  async start(values, request, signal) {
    const reply = new SteeredReply(panel, values, request);
    if (values.kind === "regex" && /\s$/.test(values.regex)) {
      reply.warnings.add(
        "The pattern ends in a space or a line break, which the reply must match.",
      );
    }
    panel.show(reply);
    await reply.generate(signal);
    const isOverruled = (_, index) => MARKS[reply.verdictAt(index)] === OVERRULED;
    // The plainest case is one where both the loser and the winner are in the model's own list.
    const isPlain = (token, i) =>
      isOverruled(token, i) && rankOf(token, token.name) <= ALTERNATIVES;
    inspector.suggest(reply, isPlain, isOverruled, (_, index) => reply.verdictAt(index));
  },
  draw(reply) {
    const marks = reply.tokens.map((_, index) => MARKS[reply.verdictAt(index)]);
    const passage = {
      opening: reply.opening,
      summary: summary(reply, marks),
      markOf: (_, index) => marks[index],
      isGrowing: !reply.ending,
      isSource: reply.values.kind === "json_schema",
    };
    inspector.draw(reply, passage, (token, index) => describe(reply, token, index));
    drawProgram(reply.program);
  },
});

/** A schema goes as it was typed: parsing it here would reorder keys and round numbers. */
async function steering({ kind, [kind]: source, sampler_args: args }) {
  if (kind !== "sampler_wasm") return { [kind]: source };
  if (!source) throw new Failure("No program", "Choose a .wasm file first.", { param: kind });
  return { sampler_wasm: await base64(source), ...(args && { sampler_args: args }) };
}

async function base64(file) {
  const buffer = await file.arrayBuffer().catch(() => {
    const advice = `${file.name} has changed or gone since you chose it. Choose it again.`;
    throw new Failure("Cannot read the program", advice, { param: "sampler_wasm" });
  });
  return btoa(Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join(""));
}

function summary(reply, marks) {
  const { tokens, twins, departure, ending } = reply;
  const times = (mark) => marks.filter((other) => other === mark).length;
  const parts = [counted(tokens.length, "token")];
  if (twins.length) {
    const isLowerBound = departure || twins.length < tokens.length;
    parts.push(`${isLowerBound ? "at least " : ""}${times(OVERRULED)} overruled`);
    const others = [MARKS.respelled, MARKS.edited].filter(times);
    parts.push(...others.map((mark) => `${times(mark)} ${mark.meaning} (${mark.sign})`));
  } else if (tokens.length && !reply.isExplaining) {
    parts.push("overruled tokens unknown");
  }
  const byProgram = reply.program && reply.finishReason === "stop" && !tokens.at(-1)?.isEnd;
  return [...parts, byProgram ? "ended by the program" : ending].filter(Boolean).join(" · ");
}

function drawProgram(program) {
  programOutput.hidden = !program;
  if (!program) return;
  const block = (title, text) => {
    const attributes = { class: "card", tabindex: "0", role: "group", "aria-label": title };
    return element("div", {}, element("h3", {}, title), element("pre", attributes, text));
  };
  const { log, result } = program;
  say(
    programOutput,
    block("Program’s log", log || "(empty)"),
    result && block("Program’s result", result),
  );
}

function describe(reply, token, index) {
  const processed = processedOf(token);
  const noun = NOUNS[reply.values.kind];
  const heading = reply.temperature === 1 ? `After ${noun}` : `After ${noun} and temperature`;
  const about = {
    why: standing(token),
    gaps: [reply.gapAt(token)],
    tag: "chosen",
    hint: hint(reply),
  };
  if (!processed) {
    if (!reply.ending) about.why.push("The steering’s effect comes when the reply ends.");
    return {
      ...about,
      columns: reply.isExplaining ? [shareColumn(heading, () => PENDING, PENDING)] : [],
    };
  }
  about.why.push(...account(reply, token, index));
  const logprobOf = (name) => processed.top.get(name) ?? reply.absenceAt(index, name);
  const column = shareColumn(heading, logprobOf, isWhole(processed) && "0%");
  return { ...about, names: processed.top.keys(), columns: [column] };
}

function account(reply, token, index) {
  const noun = NOUNS[reply.values.kind];
  const chance = percent(Math.exp(processedOf(token).logprob));
  const wanted = ["The model wanted ", ...favourite(token)];
  switch (reply.verdictAt(index)) {
    case "overruled":
      return [...wanted, `, but ${noun} overruled it. This token then had ${chance}.`];
    case "respelled":
      return [
        ...wanted,
        `, which fits ${noun} too. `,
        "But where only one text can follow, it is split as the tokenizer splits it.",
      ];
    case "diverted":
      return [
        "Without the program, this seed draws ",
        tokenName(reply.departure.name),
        ` here. The program overruled that draw, and this token then had ${chance}.`,
      ];
    case "edited":
      return [
        "The program kept the first choice and changed the odds of others. ",
        `This token had ${chance} in the draw.`,
      ];
    default:
      return [`The first choice was not overruled. This token had ${chance} in the draw.`];
  }
}

function hint({ departure }) {
  const keys = "The arrow keys move through the reply. ␣ is a space.";
  if (!departure) return keys;
  return (
    "A reply does not record the tokens that a program backs out of, " +
    `so only the first such place is sure to be marked. ${keys}`
  );
}
