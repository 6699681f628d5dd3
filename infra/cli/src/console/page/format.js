// How names, times and amounts are written.

/** @import { Route } from "./api.js" */

import { element } from "./dom.js";
import { DECEIVING, revealed } from "./unseen.js";

const LONGEST_NAME = 300;
const CLOCK = new Intl.DateTimeFormat([], { timeStyle: "medium", hourCycle: "h23" });
const DATE = new Intl.DateTimeFormat([], { dateStyle: "medium" });

/**
 * A name that someone else chose. Its direction does not affect the words around it.
 * @param {string} text
 */
export function name(text) {
  const short = text.length > LONGEST_NAME ? `${text.slice(0, LONGEST_NAME).toWellFormed()}…` : text;
  return element("bdi", {}, revealed(short, DECEIVING));
}

/** @param {Route} ends */
export function route({ peer, subject, agent }) {
  const caller = subject && element("span", { className: "subject" }, " for “", name(subject), "”");
  return element("span", {}, `${peer} → ${agent}`, caller);
}

/**
 * @param {string} text
 * @param {string} [tone] The state or outcome whose colour it takes.
 */
export function badge(text, tone = text) {
  const made = element("span", { className: "badge" }, text);
  made.dataset.tone = tone;
  return made;
}

/**
 * Local time, with the date unless the reader knows it.
 * @param {string | number} at
 * @param {string | number} [knownDay]
 */
export function time(at, knownDay = Date.now()) {
  const date = new Date(at);
  const day = date.toDateString() === new Date(knownDay).toDateString() ? "" : `${DATE.format(date)} `;
  return element("time", { dateTime: date.toISOString(), title: date.toISOString() }, day + CLOCK.format(date));
}

/** @param {number} amount */
export const number = (amount) => amount.toLocaleString("en");

/** @type {(amount: number, noun: string) => string} */
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** @param {number} bytes */
export function size(bytes) {
  if (bytes < 1_000) return count(bytes, "byte");
  return bytes < 999_950 ? `${(bytes / 1e3).toFixed(1)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(seconds < 1 ? 2 : 1)} s`;
  return seconds < 7_200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3_600).toFixed(1)} h`;
}
