// A form and its result.
//
// All that a panel shows is drawn from its `result`. Tasks change a result and call `draw`; they
// never touch the page, so it does not matter in which order they end.

import { Failure, NO_ANSWER, served } from "./api.js";
import { Copier } from "./copier.js";
import { button, element, say } from "./dom.js";
import { Form } from "./form.js";

export class Panel {
  result = null;
  #view;
  #section;
  #copier;
  /** `{error, retry, values}` of the latest task, with what the form held as it began. */
  #failure = null;
  #tasks = 0;
  #latest = new AbortController();
  #lifetime = new AbortController();
  #frame = 0;

  #progress = element("progress", { "aria-label": "Progress" });
  #error = element("p", { class: "error card", role: "alert" });
  #status = element("p", { class: "faint" });
  #outdated = element("p", { class: "outdated", role: "status" });
  #warnings = element("div", { class: "warnings stack", role: "status" });
  #shown = element("div", { class: "result" });

  /**
   * A view is `{nodes, request(values), start(values, request, signal), draw(result)}`. `start`
   * calls `show` with its result, which stays hidden until it `isVisible`. It may add its
   * own kind of `Form`.
   */
  constructor(id, view) {
    this.#view = view;
    this.#section = document.getElementById(id);
    this.form = new (view.Form ?? Form)(id, this.#section.querySelector("form"));
    this.form.node.addEventListener("edit", () => this.#edited());
    this.#copier = new Copier(
      () => this.#toCopy(),
      (error) => this.#fail(error),
    );
    this.form.node.append(this.#copier.node);
    this.#shown.append(...view.nodes);
    const notices = [this.#progress, this.#error, this.#status, this.#outdated, this.#warnings];
    this.#section.querySelector(".output").append(...notices, this.#shown);

    this.form.node.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#start();
    });
    this.#section.querySelector(".stop").addEventListener("click", () => {
      this.#focusSubmit();
      this.#latest.abort();
      this.draw();
    });
    addEventListener("modelchange", () => this.drawSoon());
    addEventListener("keyaccepted", () => this.#needsKey && this.#failure.retry());
    addEventListener("serverup", () => {
      if (this.#failure?.error.title === NO_ANSWER) this.#failure.retry?.();
    });
    this.draw();
  }

  /** Aborted when the form runs again. Unlike a task's signal, it outlasts Stop and other tasks. */
  get lifetime() {
    return this.#lifetime.signal;
  }

  submit() {
    this.form.node.requestSubmit();
  }

  show(result) {
    this.result = result;
    this.#copier.clear();
    this.draw();
  }

  /** Stops the latest task, and runs `task(signal)`. */
  async run(task) {
    this.#latest.abort();
    const { signal } = (this.#latest = new AbortController());
    const values = this.form.values();
    await this.wait(async () => {
      this.#fail(null);
      try {
        await task(signal);
      } catch (error) {
        if (!signal.aborted) this.#fail(error, () => this.run(task), values);
      }
    });
  }

  /** The panel is busy until `work()` ends. */
  async wait(work) {
    this.#tasks++;
    try {
      await work();
    } finally {
      this.#tasks--;
      this.draw();
    }
  }

  /** For what changes faster than the screen does. */
  drawSoon() {
    this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const [result, isBusy] = [this.result?.isVisible ? this.result : null, this.#tasks > 0];
    this.#drawBusy(isBusy);
    this.#error.hidden = !this.#failure;
    const action = this.#section.querySelector("[type=submit]").textContent;
    const rest = this.#latest.signal.aborted
      ? "Stopped before any result."
      : `Press ${action} when the form is ready.`;
    const status = isBusy ? "Waiting for the model…" : !this.#failure && rest;
    say(this.#status, !result && status);
    say(this.#outdated, result && this.#whyOutdated(result));
    const warning = (text) => element("p", { class: "warning card" }, text);
    say(this.#warnings, ...[...(result?.warnings ?? [])].map(warning));
    this.#shown.hidden = !result;
    if (result) this.#view.draw(result);
  }

  #start() {
    this.#lifetime.abort();
    this.#lifetime = new AbortController();
    this.run(async (signal) => {
      this.show(null);
      const values = this.form.values();
      const request = await this.#view.request(values);
      signal.throwIfAborted();
      await this.#view.start(values, request, signal);
    });
  }

  #edited() {
    this.#copier.clear();
    // An error is about the form as it was.
    if (this.#failure && !this.form.has(this.#failure.values)) this.#fail(null);
    this.draw();
  }

  async #toCopy() {
    const { result, form } = this;
    if (!result || !form.has(result.values)) {
      return { request: await this.#view.request(form.values()), model: served.name };
    }
    return { request: result.request, model: result.model?.name ?? served.name };
  }

  #whyOutdated({ values, model }) {
    if (model && model.fingerprint !== served.fingerprint) {
      return `This result came from ${model.name}, and the server’s model has changed since.`;
    }
    return this.form.has(values)
      ? ""
      : "This result is for the form as it was before you edited it.";
  }

  #drawBusy(isBusy) {
    this.#section.setAttribute("aria-busy", isBusy);
    const stop = this.#section.querySelector(".stop");
    const canStop = isBusy && !this.#latest.signal.aborted;
    if (!canStop && document.activeElement === stop) this.#focusSubmit();
    stop.hidden = !canStop;
    this.#progress.hidden = !isBusy;
    if (this.result?.progress) this.#progress.value = this.result.progress;
    else this.#progress.removeAttribute("value");
  }

  get #needsKey() {
    return this.#failure?.error.status === 401 && this.#failure.retry;
  }

  /** An `error` of null clears the last one. */
  #fail(error, retry = null, values = this.form.values()) {
    this.#failure = error && { error, retry, values };
    this.form.blame(error);
    if (error) {
      if (!(error instanceof Failure)) console.error(error);
      this.#error.replaceChildren(element("strong", {}, error.title ?? "Error"), error.message);
      const again = () => (this.#focusSubmit(), retry());
      const label = this.#needsKey ? "Enter a key" : "Try again";
      if (retry && error.mayPass) this.#error.append(button({}, again, label));
    }
    this.draw();
  }

  #focusSubmit() {
    this.#section.querySelector("[type=submit]").focus({ preventScroll: true });
  }
}
