// The list of tasks, with its filters, pages and lookup.

/** @import { Fields, TaskRow } from "./api.js" */

import { act } from "./action.js";
import { go, here, href, taskHref } from "./address.js";
import { Refusal, get, queryString } from "./api.js";
import { arrange, byId, element, field, find, fromTemplate, setContent } from "./dom.js";
import { badge, name, route, time } from "./format.js";
import { fill, showPager, useAsFilters } from "./forms.js";
import { Poll, claim } from "./poll.js";

const POLL_MS = 5_000;
const UUID = /^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$/i;

const list = byId("task-rows");
const hint = byId("tasks-hint");
const filters = find("#task-filters", HTMLFormElement);
const lookup = find("#lookup", HTMLFormElement);

/** @type {Map<string, HTMLElement>} */
let rows = new Map();
/** @type {string | null} */
let olderPage = null;
/** @type {string | undefined} The query that the rows answer. */
let listed;
/** @type {string | undefined} */
let lastOpened;
let isShown = false;

/** @type {(place: Fields) => Fields} */
const selection = ({ peer, state, agent, context, before }) => ({ peer, state, agent, context, before });

const poll = new Poll(read, (words) => setContent(hint, words));

export function setUpTaskList() {
  useAsFilters(filters);
  list.onkeydown = moveFocus;
  lookup.onsubmit = (event) => {
    event.preventDefault();
    act(field(lookup, "find"), field(lookup, "error"), lookUp);
  };
}

/** Follows the address, and polls only while the list is in view. */
export function showTaskList() {
  const wasShown = isShown;
  isShown = list.checkVisibility();
  const place = here();
  lastOpened = place.task ?? lastOpened;
  if (!isShown) return poll.stop();

  const query = queryString(selection(place));
  if (query !== listed) {
    draw([], null);
    setContent(hint, "Loading…");
    setContent(field(lookup, "error"));
  }
  fill(filters, place);
  showLinks();
  if (query !== listed || !wasShown) poll.start();
  listed = query;
}

export function refreshTaskList() {
  if (isShown) poll.start();
}

/** Where the reader was before opening a task. */
export const lastOpenedRow = () => rows.get(lastOpened ?? "")?.querySelector("a");

/** @param {AbortSignal} unwanted */
async function read(unwanted) {
  const wanted = selection(here());
  /** @type {{ tasks: TaskRow[], next: string | null }} */
  const { tasks, next } = await get(["tasks"], wanted, unwanted);
  draw(tasks, next);
  const none = next ? "None on this page." : queryString(wanted) ? "No task matches." : "No tasks yet.";
  setContent(hint, !tasks.length && claim(none));
  return POLL_MS;
}

/** @type {(tasks: TaskRow[], next: string | null) => void} */
function draw(tasks, next) {
  rows = new Map(tasks.map((task) => [task.id, filled(rows.get(task.id) ?? fromTemplate("task-row"), task)]));
  olderPage = next;
  arrange(list, [...rows.values()]);
  showLinks();
}

/** @type {(row: HTMLElement, task: TaskRow) => HTMLElement} */
function filled(row, task) {
  setContent(field(row, "route"), route(task));
  setContent(field(row, "state"), badge(task.state));
  setContent(field(row, "id"), task.id);
  setContent(field(row, "updated"), time(task.updated));
  return row;
}

/** Each link keeps the rest of the address. The rows are one stop for Tab. */
function showLinks() {
  const place = here();
  const stop = list.querySelector("a:focus") ?? lastOpenedRow() ?? list.querySelector("a");
  for (const [id, row] of rows) {
    const link = find("a", HTMLAnchorElement, row);
    link.href = taskHref(id);
    link.ariaCurrent = String(id === place.task);
    link.tabIndex = link === stop ? 0 : -1;
  }
  find("#to-new-task", HTMLAnchorElement).href = taskHref("new");
  showPager(byId("task-pager"), olderPage);
  const all = element("a", { href: href({ task: place.task }) }, "Show all tasks");
  const context = place.context && element("span", {}, "Context ", name(place.context));
  setContent(byId("context-filter"), context, context && all);
}

/** @param {KeyboardEvent} event */
function moveFocus(event) {
  const links = [...list.querySelectorAll("a")];
  const from = links.findIndex((link) => link === event.target);
  const to = { ArrowDown: from + 1, ArrowUp: from - 1, Home: 0, End: links.length - 1 }[event.key];
  if (to === undefined) return;
  event.preventDefault();
  links[to]?.focus();
  showLinks();
}

/** A context's id can be a UUID too, so a task is tried first. */
async function lookUp() {
  const id = find("input", HTMLInputElement, lookup).value.trim();
  const task = UUID.test(id) ? await get(["tasks", id]).catch(noneIfRefused) : undefined;
  if (!task) {
    const page = await get(["tasks"], { context: id, limit: "1" }).catch(noneIfRefused);
    if (!page?.tasks.length && !page?.next) throw new Refusal("No task or context has this id. It may have expired.");
  }
  lookup.reset();
  go(task ? taskHref(task.id) : href({ context: id }));
}

/** @param {unknown} error */
function noneIfRefused(error) {
  if (!(error instanceof Refusal)) throw error;
}
