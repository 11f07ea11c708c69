// A form's values, which outlast a reload.

import { recall, remember } from "./storage.js";

export const randomSeed = () => Math.floor(Math.random() * 100_000);

const propertyOf = (field) => (field.type === "checkbox" ? "checked" : "value");

/** The named numbers that are filled in. The server judges their ranges. */
export function numbers(values, ...names) {
  const given = names.filter((name) => values[name] !== "");
  return Object.fromEntries(given.map((name) => [name, Number(values[name])]));
}

export class Form {
  #id;
  #named;
  #onEdit;

  constructor(id, node, onEdit) {
    this.#id = id;
    this.#named = [...node.elements].filter((field) => field.name);
    this.#onEdit = onEdit;
    this.node = node;
    this.fields = node.elements;
    this.#restore();
    node.addEventListener("input", ({ target }) => {
      target.removeAttribute("aria-invalid");
      this.#edited();
    });
    node.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      node.requestSubmit();
    });
    node.querySelector(".reseed")?.addEventListener("click", () => {
      this.fields.seed.value = randomSeed();
      this.#submitEdited();
    });
    node.querySelector(".example").addEventListener("click", () => {
      node.reset();
      this.#submitEdited();
    });
    // Some browsers clear a form with `autocomplete="off"` when Back returns to a page they kept.
    addEventListener("pageshow", ({ persisted }) => persisted && this.#restore());
  }

  /** Text, or a boolean for a checkbox, or a `File`, by name. */
  values() {
    const valueOf = (field) => (field.files ? field.files[0] : field[propertyOf(field)]);
    return Object.fromEntries(this.#named.map((field) => [field.name, valueOf(field)]));
  }

  /** Whether it still has `values`. A `data-live` field takes effect without a run. */
  has(values) {
    const now = this.values();
    return this.#named.every(
      ({ name, dataset }) => "live" in dataset || now[name] === values[name],
    );
  }

  /** Points out the field that the server calls `param`, and no other. */
  blame(param) {
    const name = param?.startsWith("messages") ? "prompt" : param?.match(/^\w+/)?.[0];
    for (const field of this.#named) {
      if (!("live" in field.dataset)) field.ariaInvalid = field.name === name ? "true" : null;
    }
  }

  #submitEdited() {
    this.#edited();
    this.node.requestSubmit();
  }

  #edited() {
    remember(this.#id, JSON.stringify(this.values()));
    this.#showKind();
    this.#onEdit();
  }

  #restore() {
    const kept = JSON.parse(recall(this.#id)) ?? {};
    for (const field of this.#named) {
      if (field.name in kept && !field.files) field[propertyOf(field)] = kept[field.name];
    }
    this.#showKind();
  }

  #showKind() {
    for (const part of this.node.querySelectorAll("[data-kind]")) {
      part.hidden = part.dataset.kind !== this.fields.kind.value;
    }
  }
}
