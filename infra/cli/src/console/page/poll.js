// Reading again and again, and saying so when what is shown is stale.

import { Outage, Refusal } from "./api.js";
import { byId, element, setContent } from "./dom.js";
import { time } from "./format.js";
import { secret } from "./secret.js";

const RETRY_MS = 3_000;
/** The server reports a silent gateway within 5 s. A longer wait is for a large read, or for the server. */
const OVERDUE_MS = 10_000;

/** @type {Map<Poll, string>} Why each poll that is failing failed. */
const failures = new Map();

export class Poll {
  /** @type {number | undefined} When it last read what is on show. */
  readAt;
  /** @type {AbortController | undefined} */
  #running;
  #read;
  #onRefusal;

  /**
   * @param {(unwanted: AbortSignal) => Promise<number | void>} read Reads and shows. It gives the
   *   milliseconds until the next read, or nothing if none is needed.
   * @param {(words: string) => void} [onRefusal] With this a refusal ends the poll. Without, it is an outage.
   */
  constructor(read, onRefusal) {
    this.#read = read;
    this.#onRefusal = onRefusal;
  }

  /** Reads now. A read that is under way is dropped, so that it cannot overwrite a newer one. */
  start() {
    this.#running?.abort();
    this.#running = new AbortController();
    this.#repeat(this.#running.signal);
  }

  stop() {
    this.#running?.abort();
    this.readAt = undefined;
    failures.delete(this);
    showStaleness();
  }

  /** @param {AbortSignal} unwanted */
  async #repeat(unwanted) {
    for (;;) {
      while (document.hidden) await next("visibilitychange");
      if (unwanted.aborted || secret.isRefused) return;
      const pauseMs = await this.#attempt(unwanted);
      showStaleness();
      if (!pauseMs) return;
      await new Promise((resolve) => setTimeout(resolve, pauseMs));
    }
  }

  /** @param {AbortSignal} unwanted */
  async #attempt(unwanted) {
    const overdue = setTimeout(() => {
      failures.set(this, "The console has not answered yet.");
      showStaleness();
    }, OVERDUE_MS);
    try {
      const pauseMs = await this.#read(unwanted);
      this.readAt = Date.now();
      failures.delete(this);
      return pauseMs;
    } catch (error) {
      if (unwanted.aborted) return;
      if (error instanceof Refusal && this.#onRefusal) {
        failures.delete(this);
        return this.#onRefusal(error.message);
      }
      if (!(error instanceof Outage || error instanceof Refusal)) reportError(error);
      failures.set(this, error instanceof Error ? error.message : String(error));
      return RETRY_MS;
    } finally {
      clearTimeout(overdue);
    }
  }
}

/** @param {string} event */
const next = (event) => new Promise((resolve) => document.addEventListener(event, resolve, { once: true }));

/**
 * Words such as "Nothing is waiting", which the style sheet hides while the page is stale.
 * @param {string} words
 */
export const claim = (words) => element("span", { className: "claim" }, words);

function showStaleness() {
  document.body.classList.toggle("stale", failures.size > 0);
  const [why] = failures.values();
  if (!why) return setContent(byId("stale"));
  const reads = [...failures.keys()].flatMap(({ readAt }) => readAt ?? []);
  const headline = reads.length
    ? ["What you see is stale since ", time(Math.min(...reads)), "."]
    : ["This could not be read."];
  setContent(byId("stale"), element("strong", {}, ...headline), ` ${why} `, "The page keeps trying.");
}
