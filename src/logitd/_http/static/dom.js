/** An element. Strings among the children become text nodes, so they are never read as markup. */
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

/** `headings` holds a `[text, class]` for each column. */
export function table(headings, rows) {
  const cells = headings.map(([text, kind = ""]) =>
    element("th", { scope: "col", class: kind }, text),
  );
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, ...cells)),
    element("tbody", {}, ...rows),
  );
}
