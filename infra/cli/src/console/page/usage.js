// Usage over time: totals, a chart and a table.

/** @import { Fields, UsageRow } from "./api.js" */
/** @import { Bar } from "./chart.js" */
/** @typedef {Omit<UsageRow, "day" | "peer" | "agent">} Sum */

import { here } from "./address.js";
import { get, queryString } from "./api.js";
import { barChart } from "./chart.js";
import { byId, definition, element, find, setContent, table } from "./dom.js";
import { duration, number } from "./format.js";
import { fill, useAsFilters } from "./forms.js";
import { Poll } from "./poll.js";

const DAY_MS = 86_400_000;
const DEFAULT_DAYS = 30;
const MOST_BARS = 1_000;
const STATES = /** @type {const} */ (["completed", "failed", "canceled", "rejected"]);
const COMPACT = new Intl.NumberFormat("en", { notation: "compact" });
const SHORT_DAY = new Intl.DateTimeFormat([], { month: "short", day: "numeric", timeZone: "UTC" });

/**
 * What the chart can show.
 * @type {Record<string, { name: string, format: (amount: number) => string, legend: string[],
 *   bar: (sum: Sum) => Omit<Bar, "label"> }>}
 */
const MEASURES = {
  tasks: {
    name: "Tasks",
    format: COMPACT.format,
    legend: [...STATES],
    bar: (sum) => ({
      title: STATES.filter((state) => sum[state]).map((state) => `${number(sum[state])} ${state}`).join(", "),
      pieces: STATES.map((tone) => ({ tone, amount: sum[tone] })),
    }),
  },
  tokens: {
    name: "Tokens",
    format: COMPACT.format,
    legend: ["reported", "unknown"],
    bar: (sum) => ({
      title: tokens(sum, "totalTokens"),
      pieces: [{ tone: "reported", amount: sum.totalTokens ?? 0 }],
      hasUnknown: sum.totalTokens === null || sum.tasksWithUnknownTokens > 0,
    }),
  },
  time: {
    name: "Run time",
    format: (seconds) => `${COMPACT.format(seconds)} s`,
    legend: [],
    bar: (sum) => ({ title: duration(sum.runSeconds), pieces: [{ tone: "reported", amount: sum.runSeconds }] }),
  },
};

const filters = find("#usage form", HTMLFormElement);
const report = byId("usage-report");
const hint = byId("usage-hint");
const poll = new Poll(read, (words) => setContent(hint, words));

/** @type {{ query: string, rows: UsageRow[] } | undefined} */
let loaded;

export function setUpUsage() {
  useAsFilters(filters);
  byId("usage-refresh").onclick = () => poll.start();
}

/** Reads when the view is opened or asks for other rows, and not again by itself. */
export function showUsage() {
  const place = here();
  if (place.view !== "usage") {
    loaded = undefined;
    return poll.stop();
  }
  fill(filters, { ...place, ...selection() });
  if (loaded?.query === queryString(selection())) return draw(loaded.rows);
  loaded = undefined;
  report.hidden = true;
  setContent(hint, "Loading…");
  poll.start();
}

/** @returns {Fields & { since: string, until: string }} */
function selection() {
  const { peer, agent, since, until = dayOf(Date.now()) } = here();
  return { peer, agent, until, since: since ?? dayOf((Date.parse(until) || Date.now()) - (DEFAULT_DAYS - 1) * DAY_MS) };
}

/** @param {number} ms */
const dayOf = (ms) => new Date(ms).toISOString().slice(0, 10);

/** @param {AbortSignal} unwanted */
async function read(unwanted) {
  const wanted = selection();
  loaded = { query: queryString(wanted), rows: await get(["usage"], wanted, unwanted) };
  draw(loaded.rows);
}

/** @param {UsageRow[]} rows */
function draw(rows) {
  report.hidden = !rows.length;
  setContent(hint, !rows.length && "No task ended on these days.");
  if (!rows.length) return;
  const { measure = "", by } = here();
  drawTotals(sumOf(rows));
  drawChart(rows, Object.hasOwn(MEASURES, measure) ? MEASURES[measure] : MEASURES.tasks);
  drawTable(rows, by === "peer" || by === "agent" ? by : "day");
}

/** @param {Sum} sum */
function drawTotals(sum) {
  const totals = {
    Tasks: number(sum.tasks),
    Failed: number(sum.failed),
    "Run time": duration(sum.runSeconds),
    Tokens: tokens(sum, "totalTokens"),
  };
  setContent(byId("usage-totals"), ...Object.entries(totals).map(([name, value]) => definition(name, value)));
}

/** @type {(rows: UsageRow[], measure: typeof MEASURES[string]) => void} */
function drawChart(rows, { name, format, legend, bar }) {
  const { since, until } = selection();
  const byDay = Map.groupBy(rows, ({ day }) => day);
  const last = Math.min(Date.parse(until), Math.max(Date.now(), Date.parse(rows[rows.length - 1].day)));
  const length = Math.min(Math.floor((last - Date.parse(since)) / DAY_MS) + 1, MOST_BARS);
  const bars = Array.from({ length }, (_, index) => {
    const at = last - (length - 1 - index) * DAY_MS;
    const ofDay = byDay.get(dayOf(at));
    const shown = ofDay ? bar(sumOf(ofDay)) : { title: "no tasks", pieces: [] };
    return { ...shown, label: SHORT_DAY.format(at), title: `${dayOf(at)}: ${shown.title}` };
  });
  const keys = legend.map((tone) => {
    const key = element("li", {}, tone);
    key.dataset.tone = tone;
    return key;
  });
  const title = `${name} per day`;
  const caption = element("figcaption", {}, element("h3", {}, title), element("ul", { className: "legend" }, ...keys));
  setContent(byId("usage-chart"), caption, barChart(title, bars, format));
}

/** @type {(rows: UsageRow[], by: "day" | "peer" | "agent") => void} */
function drawTable(rows, by) {
  const groups = [...Map.groupBy(rows, (row) => row[by])].map(([key, group]) => ({ key, ...sumOf(group) }));
  groups.sort((a, b) => (by === "day" ? b.key.localeCompare(a.key) : b.tasks - a.tasks));
  const first = { day: "Day", peer: "Peer", agent: "Agent" }[by];
  const states = ["Completed", "Failed", "Canceled", "Rejected"];
  const headings = [first, "Tasks", ...states, "Run time", "Tokens in", "Tokens out", "Tokens"];
  const cells = groups.map((sum) => [
    sum.key,
    number(sum.tasks),
    ...STATES.map((state) => number(sum[state])),
    duration(sum.runSeconds),
    tokens(sum, "inputTokens"),
    tokens(sum, "outputTokens"),
    tokens(sum, "totalTokens"),
  ]);
  setContent(byId("usage-table"), table(headings, cells));
}

/** @type {(sum: Sum, kind: "inputTokens" | "outputTokens" | "totalTokens") => string} */
function tokens(sum, kind) {
  const amount = sum[kind];
  if (amount === null) return "unknown";
  return sum.tasksWithUnknownTokens ? `at least ${number(amount)}` : number(amount);
}

/** @type {(rows: UsageRow[]) => Sum} */
function sumOf(rows) {
  /** @param {keyof Sum} key */
  const total = (key) => rows.reduce((sum, row) => sum + (row[key] ?? 0), 0);
  /** @param {keyof Sum} key */
  const reported = (key) => (rows.some((row) => row[key] !== null) ? total(key) : null);
  return {
    tasks: total("tasks"),
    completed: total("completed"),
    failed: total("failed"),
    canceled: total("canceled"),
    rejected: total("rejected"),
    runSeconds: total("runSeconds"),
    inputTokens: reported("inputTokens"),
    outputTokens: reported("outputTokens"),
    totalTokens: reported("totalTokens"),
    tasksWithUnknownTokens: total("tasksWithUnknownTokens"),
  };
}
