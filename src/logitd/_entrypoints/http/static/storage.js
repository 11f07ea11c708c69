// What this tab remembers until it closes. Where the browser forbids that, it remembers nothing.

export function recall(name) {
  try {
    return sessionStorage.getItem(`logitd-${name}`);
  } catch {
    return null;
  }
}

/** A `text` of null forgets. */
export function remember(name, text) {
  try {
    // Removed first, so that a text too long to store does not leave an older one behind.
    sessionStorage.removeItem(`logitd-${name}`);
    if (text !== null) sessionStorage.setItem(`logitd-${name}`, text);
  } catch {}
}
