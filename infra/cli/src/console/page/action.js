// What a button does, and where its failure is shown.

import { Outage, Refusal } from "./api.js";
import { setContent } from "./dom.js";

/**
 * Runs one action at a time. `aria-disabled` keeps the focus, which `disabled` would drop.
 * @param {HTMLElement} button
 * @param {HTMLElement} errorLine
 * @param {() => Promise<void>} action
 */
export async function act(button, errorLine, action) {
  if (button.ariaDisabled === "true") return;
  button.ariaDisabled = "true";
  await attempt(errorLine, action);
  button.ariaDisabled = null;
}

/**
 * Clears the last error, and shows this action's if it has one.
 * @param {HTMLElement} errorLine
 * @param {() => Promise<void>} action
 */
export async function attempt(errorLine, action) {
  setContent(errorLine);
  try {
    await action();
  } catch (error) {
    if (!(error instanceof Refusal || error instanceof Outage)) reportError(error);
    setContent(errorLine, error instanceof Error ? error.message : String(error));
  }
}
