// A form's values, which outlast a reload.

import { recall, remember } from "./storage.js";

export const randomSeed = () => Math.floor(Math.random() * 100_000);

const propertyOf = (field) => (field.type === "checkbox" ? "checked" : "value");
/** Such a field takes effect without a run. */
const isLive = (field) => "live" in field.dataset;

/** The named numbers that are filled in. The server judges their ranges. */
export function numbers(values, ...names) {
  const given = names.filter((name) => values[name] !== "");
  return Object.fromEntries(given.map((name) => [name, Number(values[name])]));
}

/** Its node hears `edit` whenever a value changes. */
export class Form {
  #id;

  constructor(id, node) {
    this.#id = id;
    this.node = node;
    this.fields = node.elements;
    this.#restore();
    node.addEventListener("input", ({ target }) => {
      target.removeAttribute("aria-invalid");
      this.edited();
    });
    node.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      node.requestSubmit();
    });
    node.querySelector(".reseed")?.addEventListener("click", () => {
      this.fill({ seed: randomSeed() });
      node.requestSubmit();
    });
    node.querySelector(".example").addEventListener("click", () => {
      this.loadExample();
      node.requestSubmit();
    });
    // Some browsers clear a form with `autocomplete="off"` when Back returns to a page they kept.
    addEventListener("pageshow", ({ persisted }) => persisted && this.#restore());
  }

  /** Text, or a boolean for a checkbox, or a `File`, by name. */
  values() {
    const valueOf = (field) => (field.files ? field.files[0] : field[propertyOf(field)]);
    return Object.fromEntries(this.#named.map((field) => [field.name, valueOf(field)]));
  }

  /** Whether it still has `values`. */
  has(values) {
    const now = this.values();
    const live = new Set(this.#named.filter(isLive).map(({ name }) => name));
    const isSame = (name) => live.has(name) || now[name] === values[name];
    return Object.keys({ ...now, ...values }).every(isSame);
  }

  fill(values) {
    this.#assign(values);
    this.edited();
  }

  loadExample() {
    this.node.reset();
    this.edited();
  }

  /** Points out the field that `error` names, if any. */
  blame(error) {
    const param = error?.param;
    this.pointOut(param?.startsWith("messages") ? "prompt" : param?.match(/^\w+/)?.[0]);
  }

  pointOut(name) {
    for (const field of this.#named) {
      if (!isLive(field)) field.ariaInvalid = field.name === name ? "true" : null;
    }
  }

  edited() {
    this.tidy();
    remember(this.#id, JSON.stringify(this.values()));
    this.node.dispatchEvent(new Event("edit"));
  }

  /** A form whose fields come and go makes those that the kept `values` need. */
  fit(values) {}

  /** Shows the parts that the values call for. */
  tidy() {
    for (const part of this.node.querySelectorAll("[data-kind]")) {
      part.hidden = part.dataset.kind !== this.fields.kind.value;
    }
  }

  get #named() {
    return [...this.fields].filter((field) => field.name);
  }

  #assign(values) {
    for (const field of this.#named) {
      if (field.name in values && !field.files) field[propertyOf(field)] = values[field.name];
    }
  }

  #restore() {
    const kept = JSON.parse(recall(this.#id)) ?? {};
    this.fit(kept);
    this.#assign(kept);
    this.tidy();
  }
}
