// Shows the view that the address names. Each runs its example when it is first opened.

import { send } from "./api.js";
import { openSample } from "./sample.js";
import { openScore } from "./score.js";
import { openSteer } from "./steer.js";

const VIEWS = { score: openScore, sample: openSample, steer: openSteer };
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
  if (!opened.has(view)) VIEWS[view]();
  opened.add(view);
}

async function nameModel() {
  // Whatever goes wrong here goes wrong in the view too, which reports it.
  const models = await send({ route: "v1/models" }).catch(() => null);
  document.getElementById("model").textContent = models?.data[0].id ?? "";
}

addEventListener("hashchange", showView);
showView();
nameModel();
