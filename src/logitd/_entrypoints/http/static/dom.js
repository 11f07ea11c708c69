/** An element. Strings among the children become text nodes, so they are never read as markup. */
export function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter(Boolean));
  return node;
}

export function button(attributes, onClick, ...children) {
  const node = element("button", { type: "button", ...attributes }, ...children);
  node.addEventListener("click", onClick);
  return node;
}

/** `headings` holds a `[text, class]` for each column. */
export function headingRow(headings) {
  const cell = ([text, kind = ""]) => element("th", { scope: "col", class: kind }, text);
  return element("tr", {}, ...headings.map(cell));
}

/** Leaves `node` alone if its text would stay the same, so that a screen reader says it once. */
export function say(node, ...parts) {
  const next = element("div", {}, ...parts);
  if (next.textContent !== node.textContent) node.replaceChildren(...next.childNodes);
}

/** Gives `parent` these children without moving those it has, which keep a click or the focus. */
export function arrange(parent, children) {
  for (const old of [...parent.children]) if (!children.includes(old)) old.remove();
  for (const [index, child] of children.entries()) {
    const there = parent.children[index] ?? null;
    if (there !== child) parent.insertBefore(child, there);
  }
}
