// The Steer view: a reply under a grammar or a program, and where the model was overruled.

import { Failure } from "./api.js";
import { element } from "./dom.js";
import { counted, percent } from "./format.js";
import { generate, generationRequest, openingOf } from "./generation.js";
import { Inspector, favourite, shareColumn, standing } from "./inspector.js";
import { Panel } from "./panel.js";
import { Passage } from "./passage.js";
import { ALTERNATIVES, isWhole, likeliest, rankOf } from "./tokens.js";

const NOUNS = {
  json_schema: "the schema",
  regex: "the pattern",
  grammar: "the grammar",
  sampler_wasm: "the program",
};

const inspector = new Inspector();
const passage = new Passage("Steered tokens", (token) => inspector.show(token, details(token)));
const programOutput = element("div", { class: "program stack" });
const panel = new Panel("steering", {
  request,
  show,
  result: [passage.node, inspector.node, programOutput],
});

/** The request whose reply is on show. */
let shown = null;

export function openSteer() {
  const { kind } = panel.fields;
  const showFields = () => {
    for (const field of panel.form.querySelectorAll("[data-kind]")) {
      field.hidden = field.dataset.kind !== kind.value;
    }
  };
  kind.addEventListener("change", showFields);
  showFields();
  panel.submit();
}

async function request() {
  const { prompt, chat } = panel.fields;
  const settings = { ...panel.numbers("temperature", "max_tokens"), seed: panel.seed() };
  return generationRequest(prompt.value, chat.checked, { ...settings, ...(await steering()) });
}

async function steering() {
  const kind = panel.fields.kind.value;
  const field = panel.fields[kind];
  if (kind === "json_schema") return { json_schema: parsedIfPossible(field.value) };
  if (kind !== "sampler_wasm") return { [kind]: field.value };
  if (!field.files.length) throw new Failure("No program", "Choose a .wasm file first.", kind);
  const args = panel.fields.sampler_args.value;
  return { sampler_wasm: await base64(field.files[0]), ...(args && { sampler_args: args }) };
}

/** The server takes a schema as text too, and says what is wrong with it. */
function parsedIfPossible(text) {
  try {
    return JSON.parse(text) ?? text;
  } catch {
    return text;
  }
}

async function base64(file) {
  const buffer = await file.arrayBuffer().catch(() => {
    const advice = `${file.name} has changed or gone since you chose it. Choose it again.`;
    throw new Failure("Cannot read the program", advice, "sampler_wasm");
  });
  return btoa(Array.from(new Uint8Array(buffer), (byte) => String.fromCharCode(byte)).join(""));
}

const kindOf = ({ body }) => Object.keys(NOUNS).find((kind) => kind in body);

/** Temperature never changes which token leads, so only steering can have. */
const isOverruled = (token) =>
  token.processed !== undefined && likeliest(token.processed) !== likeliest(token);

async function show(request, signal) {
  shown = request;
  const isProgram = kindOf(request) === "sampler_wasm";
  passage.reset(openingOf(request), { monospace: kindOf(request) === "json_schema" });
  inspector.clear();
  programOutput.hidden = !isProgram;
  const onTokens = (tokens, chunk) => {
    passage.append(tokens);
    if (isProgram) showOutput(chunk);
    panel.reveal();
  };
  // A program may go back over its text, which a stream would have sent already.
  const ending = await generate(request, signal, onTokens, { streamed: !isProgram });
  if (shown !== request) return;

  const { tokens } = passage;
  tokens.forEach((token, index) => isOverruled(token) && passage.mark(index, "overruled"));
  const overruled = `${tokens.filter(isOverruled).length} overruled`;
  passage.summarise([counted(tokens.length, "token"), overruled, ending].join(" · "));
  // The plainest case is one where both the loser and the winner are in the model's own list.
  const isPlain = (token) => isOverruled(token) && rankOf(token, token.name) <= ALTERNATIVES;
  passage.suggest(tokens.findIndex(tokens.some(isPlain) ? isPlain : isOverruled));
}

function showOutput({ sampler_logs: log, sampler_result: result }) {
  const block = (title, text) => {
    const attributes = { class: "card", tabindex: "0", role: "group", "aria-label": title };
    return element("div", {}, element("h3", {}, title), element("pre", attributes, text));
  };
  programOutput.replaceChildren(block("Program’s log", log || "(empty)"));
  if (result) programOutput.append(block("Program’s result", result));
}

function details(token) {
  const { processed } = token;
  const kind = kindOf(shown);
  const isGreedy = shown.body.temperature === 0;
  const why = standing(token);
  const columns = [shareColumn("Model’s probability", token, "lower")];
  if (processed) {
    // A grammar only removes tokens, but a program can also push one off the end of the list.
    // Temperature 0 leaves one token, whatever else was allowed.
    const isSure = !isGreedy && (kind !== "sampler_wasm" || isWhole(processed));
    const absent = isSure ? "ruled out" : isGreedy ? "0%" : "lower";
    const heading = `After ${NOUNS[kind]}${shown.body.temperature === 1 ? "" : " and temperature"}`;
    columns.push(shareColumn(heading, processed, absent));
    const chance = percent(Math.exp(processed.logprob));
    if (isOverruled(token)) {
      why.push("The model wanted ", ...favourite(token), `, but ${NOUNS[kind]} overruled it.`);
      why.push(` This token then had ${chance}.`);
    } else {
      why.push(`The first choice was not overruled. This token had ${chance} in the draw.`);
    }
  }
  const hint = "The arrow keys move through the reply. ␣ is a space.";
  return { why, columns, tag: "chosen", hint };
}
