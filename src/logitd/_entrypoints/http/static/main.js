// Shows the view that the address names. Each runs its forms when it is first opened.

import { describeModel, served } from "./api.js";
import { panel as deciding } from "./decide.js";
import { panel as comparing } from "./odds.js";
import { panel as ranking } from "./rank.js";
import { panel as sampling } from "./sample.js";
import { panel as scoring } from "./score.js";
import { panel as steering } from "./steer.js";

const VIEWS = {
  score: [scoring, ranking],
  sample: [sampling],
  steer: [steering, comparing],
  decide: [deciding],
};
const opened = new Set();

function showView() {
  const named = location.hash.slice(1);
  const view = Object.hasOwn(VIEWS, named) ? named : "sample";
  for (const node of document.querySelectorAll("[data-view]")) {
    node.hidden = node.dataset.view !== view;
  }
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${view}` ? "page" : null;
  }
  if (!opened.has(view)) VIEWS[view].forEach((panel) => panel.submit());
  opened.add(view);
}

// Whatever goes wrong here goes wrong in the view too, which reports it.
const checkModel = () => describeModel(undefined, { asksForKey: false }).catch(() => null);

addEventListener("hashchange", showView);
addEventListener("modelchange", () => (document.getElementById("model").textContent = served.name));
// The user may be back from restarting the server.
addEventListener("focus", async () => (await checkModel()) && dispatchEvent(new Event("serverup")));
showView();
checkModel();
