// State that several parts of the page share. Whoever watches it hears of each change.

/** Values are compared as JSON, so setting an equal one tells nobody. */
export function state(initial) {
  const changes = new EventTarget();
  let value = initial;
  return {
    get value() {
      return value;
    },
    set(next) {
      if (JSON.stringify(next) === JSON.stringify(value)) return;
      value = next;
      changes.dispatchEvent(new Event("change"));
    },
    /** Calls `listener` at each change, until `signal` aborts. */
    watch(listener, signal) {
      changes.addEventListener("change", () => listener(value), { signal });
    },
  };
}
