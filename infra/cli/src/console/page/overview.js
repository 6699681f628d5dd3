// The tenant's peers and agents, which several views need.

/** @import { Overview } from "./api.js" */

import { get } from "./api.js";
import { Poll } from "./poll.js";

/** The server reads every peer's secret to answer. */
const POLL_MS = 60_000;

/** @type {Overview | undefined} */
export let overview;

/** @type {((overview: Overview) => void)[]} */
const listeners = [];

/** @param {(overview: Overview) => void} listener */
export const onOverview = (listener) => void listeners.push(listener);

export const overviewPoll = new Poll(async (unwanted) => {
  /** @type {Overview} */
  const fresh = await get(["overview"], {}, unwanted);
  if (JSON.stringify(fresh) !== JSON.stringify(overview)) {
    overview = fresh;
    for (const listener of listeners) listener(fresh);
  }
  return POLL_MS;
});
