// A request as text to paste elsewhere. The API key is never in it.

import { CHAT, COMPLETIONS, DECISIONS, LOGLIKELIHOOD } from "./api.js";
import { currentKey } from "./key.js";

const REPLAY_FIELDS = {
  [COMPLETIONS]: "completion",
  [CHAT]: "request",
  [LOGLIKELIHOOD]: "loglikelihood",
  [DECISIONS]: "decision",
};
const PYTHON_WORDS = new Map([
  [true, "True"],
  [false, "False"],
  [null, "None"],
]);

const address = (route) => new URL(route, location.origin + location.pathname).href;

const shellWord = (text) =>
  /^[\w/.:@-]+$/.test(text) ? text : `'${text.replaceAll("'", `'\\''`)}'`;

function curl({ route, body }) {
  const url = address(route).replaceAll("'", "%27");
  const lines = [`curl '${url}'`, "-H 'Content-Type: application/json'"];
  if (currentKey() !== null) lines.push('-H "Authorization: Bearer $LOGITD_API_KEY"');
  // A quoted here-document needs no escapes, and unlike an argument it can hold a whole module.
  lines.push(`--data-binary @- <<'JSON'\n${JSON.stringify(body)}\nJSON\n`);
  return lines.join(" \\\n  ");
}

function literal(value) {
  if (PYTHON_WORDS.has(value)) return PYTHON_WORDS.get(value);
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value === "object") return `{${pairs(value).join(", ")}}`;
  return JSON.stringify(value);
}

const pairs = (object) =>
  Object.entries(object).map(([key, value]) => `${literal(key)}: ${literal(value)}`);

function python({ route, body }) {
  const keyed = currentKey() !== null;
  const header = `    headers={"Authorization": "Bearer " + os.environ["LOGITD_API_KEY"]},`;
  return [
    ...(keyed ? ["import os", ""] : []),
    "import httpx",
    "",
    "reply = httpx.post(",
    `    ${literal(address(route))},`,
    ...(keyed ? [header] : []),
    "    json={",
    ...pairs(body).map((pair) => `        ${pair},`),
    "    },",
    "    timeout=None,",
    ")",
    "print(reply.text)\n",
  ].join("\n");
}

const replay = ({ route, body }) => `${JSON.stringify({ [REPLAY_FIELDS[route]]: body })}\n`;

export const SNIPPETS = { curl, Python: python, "replay line": replay };

/** A line names no model, and `logitd replay` would load its default one. */
export const replayCommand = (model) => `logitd replay requests.jsonl --model ${shellWord(model)}`;

export const serverAddress = () => address(".");
