// JSON texts that differ only in how they are written.

const PART = /"(?:[^"\\]|\\.)*"?|[{}[\],:]|[^\s"{}[\],:]+/g;
// A double tells apart any two numbers of so many digits.
const SAFE_DIGITS = 15;

const partsOf = (text) => text.match(PART) ?? [];

/** On one line, with a space after each comma and colon. */
export const oneLine = (text) =>
  partsOf(text)
    .map((part) => ([",", ":"].includes(part) ? `${part} ` : part))
    .join("");

function indented(text, unit) {
  let depth = 0;
  const line = (step) => `\n${unit.repeat((depth += step))}`;
  const laidOut = partsOf(text).map((part) => {
    if (["{", "["].includes(part)) return part + line(1);
    if (["}", "]"].includes(part)) return line(-1) + part;
    if (part === ",") return part + line(0);
    return part === ":" ? ": " : part;
  });
  return laidOut.join("").replace(/(?<=[{[])\n *\n *(?=[}\]])/g, "");
}

/** The ways in which a model is likely to write a whole text. */
export const layoutsOf = (text) => [
  partsOf(text).join(""),
  oneLine(text),
  indented(text, "  "),
  indented(text, "    "),
];

/** One string for equal values, whatever their spacing, escapes, order of keys or 1.0 for 1. */
export function valueKey(text) {
  const isLong = (part) => /^-?\d/.test(part) && part.replace(/\D/g, "").length > SAFE_DIGITS;
  const parts = partsOf(text).map((part) => (isLong(part) ? `{"digits":"${part}"}` : part));
  const sorted = (_, value) =>
    value && typeof value === "object" && !Array.isArray(value)
      ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)))
      : value;
  try {
    return JSON.stringify(JSON.parse(parts.join("")), sorted);
  } catch {
    // It was cut before its end.
    return parts.join("");
  }
}
