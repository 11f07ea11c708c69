// The API key, asked for when the server first wants one.

const STORED = "logitd-api-key";
const dialog = document.getElementById("key");
const field = dialog.querySelector("input");
let key = storage()?.getItem(STORED) ?? null;
let answer = null;

dialog.querySelector(".cancel").addEventListener("click", () => dialog.close());

/** Null where the browser forbids storage. */
function storage() {
  try {
    return sessionStorage;
  } catch {
    return null;
  }
}

export const currentKey = () => key;

/** Resolves to whether the user gave a key. Requests that fail together share one question. */
export function askForKey() {
  answer ??= new Promise((resolve) => {
    dialog.querySelector(".error").hidden = key === null;
    dialog.returnValue = field.value = "";
    dialog.onclose = () => {
      const given = dialog.returnValue === "use";
      if (given) {
        key = field.value.trim();
        storage()?.setItem(STORED, key);
      }
      answer = null;
      resolve(given);
    };
    dialog.showModal();
  });
  return answer;
}
