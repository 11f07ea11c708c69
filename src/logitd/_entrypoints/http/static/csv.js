// Tables as CSV, for a spreadsheet.

import { element } from "./dom.js";

// The guard of `logitd score`, in _tables/writers.py.
const FORMULA = /^[\t\r\n]*[-+=@]/;
const NUMBER = /^[-+]((\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%?)?$/;
// Without it, Excel reads the file in a legacy encoding.
const BYTE_ORDER_MARK = "\ufeff";

/** Text is always quoted, since a spreadsheet may also split at semicolons and tabs. */
function cell(value) {
  if (typeof value !== "string") return value ?? "";
  const guard = FORMULA.test(value) && !NUMBER.test(value) ? "'" : "";
  return `"${guard}${value.replaceAll('"', '""')}"`;
}

/** Each row is an object, and `columns` names the fields to write. */
export function downloadCsv(name, columns, rows) {
  const cells = (row) => columns.map((column) => cell(row[column]));
  const lines = [columns, ...rows.map(cells)].map((line) => `${line.join(",")}\r\n`);
  const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, ...lines], { type: "text/csv" }));
  element("a", { href, download: name }).click();
  // Some browsers read it only once the user has agreed to save it.
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
