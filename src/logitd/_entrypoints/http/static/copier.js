// The buttons that copy a panel's request.

import { button, element } from "./dom.js";
import { SNIPPETS, replayCommand, serverAddress } from "./snippets.js";

export class Copier {
  #status = element("span", { role: "status" });
  #preview = element("pre", { class: "card", tabindex: "0", hidden: "" });
  #advice = element("p", { class: "advice", hidden: "" });

  /** `read()` resolves to `{request, model}`, the second being a name or null. */
  constructor(read, onError) {
    const buttons = Object.keys(SNIPPETS).map((name) => {
      const copy = () => read().then((found) => this.#copy(name, found), onError);
      return button({ class: "link", "aria-label": `Copy as ${name}` }, copy, name);
    });
    const shown = [this.#status, this.#preview, this.#advice];
    this.node = element("div", { class: "copy actions" }, "Copy as", ...buttons, ...shown);
  }

  clear() {
    this.#preview.hidden = this.#advice.hidden = true;
    this.#status.textContent = "";
  }

  async #copy(name, { request, model }) {
    this.clear();
    this.#preview.textContent = SNIPPETS[name](request);
    this.#preview.hidden = false;
    if (name === "replay line") this.#advise(model ?? serverAddress());
    try {
      await navigator.clipboard.writeText(this.#preview.textContent);
      this.#status.textContent = "Copied.";
    } catch {
      // Browsers keep the clipboard from plain-HTTP pages beyond localhost.
      getSelection().selectAllChildren(this.#preview);
      this.#status.textContent = "Selected: press Ctrl+C or ⌘C.";
    }
  }

  #advise(model) {
    this.#advice.replaceChildren(
      "Save it as requests.jsonl, and run",
      element("code", { class: "command card" }, replayCommand(model)),
      "Add the server’s other model flags, if it has any, or run the line on the server itself with ",
      element("code", {}, `--model ${serverAddress()}`),
    );
    this.#advice.hidden = false;
  }
}
