// What every form has: one run at a time, its errors, and its request to copy.

import { Failure } from "./api.js";
import { element } from "./dom.js";
import { SNIPPETS } from "./snippets.js";

/** The reason on a signal that the user stopped, as against one that a newer run replaced. */
export const STOPPED = new DOMException("Stopped.", "AbortError");

const randomSeed = () => Math.floor(Math.random() * 100_000);

export class Panel {
  /** The request behind what is on show, until the form is edited. */
  sent = null;
  #section;
  #error = element("p", { class: "error card", role: "alert", hidden: "" });
  #waiting = element("p", { class: "faint", hidden: "" }, "Waiting for the model…");
  #result = element("div", { class: "result", hidden: "" });
  #current = new AbortController();

  /** `request()` reads the form; `show(request, signal)` sends it and fills in `result`. */
  constructor(id, { request, show, result }) {
    this.#section = document.getElementById(id);
    this.form = this.#section.querySelector("form");
    this.fields = this.form.elements;
    this.#result.append(...result);
    this.#section.querySelector(".output").append(this.#error, this.#waiting, this.#result);
    this.form.append(this.#copier(request));

    this.form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.run(async (signal) => {
        this.#result.hidden = true;
        this.#waiting.hidden = false;
        const latest = await request();
        signal.throwIfAborted();
        this.sent = latest;
        await show(latest, signal);
      });
    });
    this.form.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      this.submit();
    });
    this.form.querySelector(".stop")?.addEventListener("click", () => {
      this.form.querySelector("[type=submit]").focus();
      this.#current.abort(STOPPED);
    });
    this.form.querySelector(".reseed")?.addEventListener("click", () => {
      this.fields.seed.value = randomSeed();
      this.submit();
    });
  }

  submit() {
    this.form.requestSubmit();
  }

  /** Runs `task(signal)` in place of any that is still running. */
  async run(task) {
    this.#current.abort();
    const mine = (this.#current = new AbortController());
    this.#clearError();
    this.#setBusy(true);
    try {
      await task(mine.signal);
    } catch (error) {
      if (!mine.signal.aborted) this.fail(error);
    }
    if (this.#current === mine) this.#setBusy(false);
  }

  /** There is something to see. */
  reveal() {
    this.#waiting.hidden = true;
    this.#result.hidden = false;
  }

  fail(error) {
    if (!(error instanceof Failure)) console.error(error);
    this.#error.replaceChildren(element("strong", {}, error.title ?? "Error"), error.message);
    this.#error.hidden = false;
    const name = error.param?.startsWith("messages") ? "prompt" : error.param;
    this.fields.namedItem(name ?? "")?.setAttribute("aria-invalid", "true");
  }

  /** The named number fields that are filled in. The server judges their ranges. */
  numbers(...names) {
    const given = names.filter((name) => this.fields[name].value !== "");
    return Object.fromEntries(given.map((name) => [name, this.fields[name].valueAsNumber]));
  }

  /** A request always names its seed, so that it can be repeated. */
  seed() {
    return this.numbers("seed").seed ?? randomSeed();
  }

  #clearError() {
    this.#error.hidden = true;
    for (const field of this.fields) field.removeAttribute("aria-invalid");
  }

  #setBusy(busy) {
    this.#section.setAttribute("aria-busy", busy);
    this.form.querySelector(".stop")?.toggleAttribute("hidden", !busy);
    if (!busy) this.#waiting.hidden = true;
  }

  #copier(request) {
    const status = element("span", { role: "status" });
    const preview = element("pre", { class: "card", tabindex: "0", hidden: "" });
    const buttons = Object.entries(SNIPPETS).map(([name, write]) => {
      const label = `Copy as ${name}`;
      const button = element("button", { type: "button", class: "link", "aria-label": label }, name);
      button.addEventListener("click", async () => {
        try {
          preview.textContent = write(this.sent ?? (await request()));
          preview.hidden = false;
          status.textContent = await copy(preview);
        } catch (error) {
          this.fail(error);
        }
      });
      return button;
    });
    for (const change of ["input", "submit"]) {
      this.form.addEventListener(change, () => {
        this.sent = null;
        preview.hidden = true;
        status.textContent = "";
      });
    }
    return element("div", { class: "copy actions" }, "Copy as", ...buttons, status, preview);
  }
}

async function copy(preview) {
  try {
    await navigator.clipboard.writeText(preview.textContent);
    return "Copied.";
  } catch {
    // Browsers keep the clipboard from plain-HTTP pages beyond localhost.
    getSelection().selectAllChildren(preview);
    return "Selected: press Ctrl+C or ⌘C.";
  }
}
