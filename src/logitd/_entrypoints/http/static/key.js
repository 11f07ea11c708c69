// The API key: asked for when the server wants one, and stored once the server has accepted it.

import { recall, remember } from "./storage.js";

const STORED = "api-key";
const dialog = document.getElementById("key");
const field = dialog.querySelector("input");
let key = recall(STORED);
let accepted = key;
let answer = null;

dialog.querySelector(".cancel").addEventListener("click", () => dialog.close());

export const currentKey = () => key;

/** The window hears `keyaccepted` when the key is a new one. */
export function acceptKey(sent) {
  if (sent !== key || sent === accepted) return;
  remember(STORED, (accepted = sent));
  dispatchEvent(new Event("keyaccepted"));
}

/**
 * Replaces the key that the server has just refused, and resolves to whether there is another to
 * try. Requests that fail together share one question.
 */
export async function replaceKey(refused) {
  if (key !== refused && key !== null) return true;
  remember(STORED, (key = accepted = null));
  answer ??= new Promise((resolve) => {
    dialog.querySelector(".error").hidden = refused === null;
    dialog.returnValue = field.value = "";
    dialog.onclose = () => {
      if (dialog.returnValue === "use") key = field.value.trim();
      answer = null;
      resolve(key !== null);
    };
    dialog.showModal();
  });
  return answer;
}
