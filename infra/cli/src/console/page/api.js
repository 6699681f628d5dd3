// The console's API: what it answers with, and how to call it.

/**
 * @typedef {{ name: string, inbound: boolean, hasToken: boolean, identity?: { issuer: string },
 *   revoked?: true, agents: string[], mayApprove: string[], webhooks: string[],
 *   rateLimitPerMinute: number, maxTasksPerDay?: number, maxTokensPerDay?: number,
 *   url: string | null }} Peer
 * @typedef {{ id: string, backend: string, description: string | null, url: string | null,
 *   exposed: boolean, default: boolean }} Agent
 * @typedef {{ target: string, tenant: string, url: string, enabled: boolean, peers: Peer[],
 *   removedPeers: string[], agents: Agent[], approvers: { name: string, agents: string[] }[] }} Overview
 *
 * @typedef {{ text?: string, data?: unknown, raw?: string, url?: string, filename?: string,
 *   mediaType?: string, metadata?: object }} Part
 * @typedef {{ peer: string, subject?: string, agent: string }} Route
 * @typedef {Route & { id: string, contextId: string, state: string, created: string,
 *   updated: string }} TaskRow
 * @typedef {{ seq: number, at: string, kind: "message" | "status" | "output" | "approval" | "note",
 *   text?: string, parts?: Part[], state?: string, cause?: string, artifactId?: string,
 *   artifactName?: string, append?: boolean }} TaskEvent
 * @typedef {TaskRow & { seq: number, waitsFor: "answer" | "approval" | null, cancelRequested: boolean,
 *   tokens?: { input: number, output: number, total: number }, events: TaskEvent[] }} Task
 * @typedef {Route & { approvalId: string, taskId: string, request: string, parts: Part[],
 *   deadline: string, outcome: "waiting" | "approved" | "denied" | "lapsed",
 *   decidedBy: string | null, decidedAt: string | null, reason?: string }} Approval
 *
 * @typedef {{ day: string, peer: string, agent: string, tasks: number, completed: number,
 *   failed: number, canceled: number, rejected: number, runSeconds: number,
 *   inputTokens: number | null, outputTokens: number | null, totalTokens: number | null,
 *   tasksWithUnknownTokens: number }} UsageRow
 * @typedef {{ id: string, at: string, kind: string, action: string, by: string, peers: string[],
 *   agents: string[], taskId?: string, subject?: string, request?: string, reason?: string,
 *   changes?: string[], unconfirmed?: true }} AuditRecord
 *
 * @typedef {Record<string, string | undefined>} Fields Named values, where an empty one is as none.
 */

import { secret } from "./secret.js";

/** A cancel may take 30 s, and so may a send. */
const TIMEOUT_MS = 60_000;

/** The request arrived and was refused. Repeating it would not help. */
export class Refusal extends Error {}

/** Something did not answer, so an action may or may not have happened. */
export class Outage extends Error {}

/** @param {Fields} fields */
export function queryString(fields) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(fields)) if (value) query.set(name, value);
  return query.size ? `?${query}` : "";
}

/**
 * @param {string[]} path
 * @param {Fields} [query]
 * @param {AbortSignal} [unwanted]
 */
export function get(path, query = {}, unwanted = new AbortController().signal) {
  const signal = AbortSignal.any([unwanted, AbortSignal.timeout(TIMEOUT_MS)]);
  return call(path, query, { signal });
}

/**
 * @param {string[]} path
 * @param {object} [body]
 */
export function post(path, body = {}) {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  return call(path, {}, { method: "POST", body: JSON.stringify(body), signal });
}

/**
 * @param {string[]} path
 * @param {Fields} query
 * @param {RequestInit} request
 * @returns {Promise<any>}
 */
async function call(path, query, request) {
  const url = `/api/${path.map(encodeURIComponent).join("/")}${queryString(query)}`;
  const headers = { Authorization: `Bearer ${secret.value}`, "Content-Type": "application/json" };
  let response, body;
  try {
    response = await fetch(url, { ...request, headers });
    body = await response.text();
  } catch {
    throw new Outage("The console does not answer. Is “a2a-gateway console” still running?");
  }
  if (response.ok) return JSON.parse(body, path[0] === "usage" ? undefined : keepDigits);
  if (response.status === 401) secret.refused();
  const words = errorIn(body) || `The console answered HTTP ${response.status}.`;
  throw response.status >= 500 ? new Outage(words) : new Refusal(words);
}

/**
 * A number in a data part must be shown as it was written, even if a double cannot hold it.
 * The API's own numbers are small integers, except in `usage`.
 * @param {string} _key
 * @param {unknown} value
 * @param {{ source?: string }} [written]
 */
function keepDigits(_key, value, { source } = {}) {
  return typeof value === "number" && source && source !== String(value) ? JSON.rawJSON(source) : value;
}

/**
 * @param {string} body
 * @returns {string | undefined}
 */
function errorIn(body) {
  try {
    return JSON.parse(body).error;
  } catch {
    // A request that cannot be parsed is refused in plain text.
    return body;
  }
}
