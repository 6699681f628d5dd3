// The address holds the view, its filters, the page and the open task. Views only follow it.

/** @import { Fields } from "./api.js" */

import { queryString } from "./api.js";

/** @type {() => void} */
let onMove = () => {};

/** @returns {Fields} */
export const here = () => Object.fromEntries(new URLSearchParams(location.search));

/** @param {Fields} place */
export const href = (place) => `/${queryString(place)}`;

/**
 * The address of a task, beside the list that is on show.
 * @param {string} task
 */
export const taskHref = (task) => href({ ...(here().view ? {} : here()), task });

/** @param {string} address */
export function go(address) {
  if (new URL(address, location.href).href !== location.href) history.pushState(null, "", address);
  onMove();
}

/**
 * Calls `listener` after each move. Links are followed without loading the page again.
 * @param {() => void} listener
 */
export function watchAddress(listener) {
  onMove = listener;
  addEventListener("popstate", listener);
  document.addEventListener("click", (event) => {
    const link = event.target instanceof Element && event.target.closest("a");
    const wantsOwnTab = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey;
    if (!link || wantsOwnTab) return;
    event.preventDefault();
    go(link.href);
  });
}
