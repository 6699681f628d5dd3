// The audit: who did what, newest first.

/** @import { AuditRecord } from "./api.js" */

import { here, href } from "./address.js";
import { get } from "./api.js";
import { byId, definition, element, find, setContent } from "./dom.js";
import { FoldedText } from "./fold.js";
import { badge, name, time } from "./format.js";
import { fill, showPager, useAsFilters } from "./forms.js";
import { Poll } from "./poll.js";
import { DECEIVING } from "./unseen.js";

const filters = find("#audit form", HTMLFormElement);
const list = byId("audit-records");
const hint = byId("audit-hint");
const pager = byId("audit-pager");
const poll = new Poll(read, (words) => setContent(hint, words));

export function setUpAudit() {
  useAsFilters(filters);
  byId("audit-refresh").onclick = () => poll.start();
}

/** Reads when the address changes, and not again by itself. */
export function showAudit() {
  if (here().view !== "audit") return poll.stop();
  fill(filters, here());
  list.replaceChildren();
  showPager(pager, null);
  setContent(hint, "Loading…");
  poll.start();
}

/** @param {AbortSignal} unwanted */
async function read(unwanted) {
  const { since, until, peer, agent, kind, before } = here();
  /** @type {{ records: AuditRecord[], next: string | null }} */
  const { records, next } = await get(["audit"], { since, until, peer, agent, kind, before }, unwanted);
  list.replaceChildren(...records.map(recordView));
  setContent(hint, !records.length && (next ? "None on this page." : "No record matches."));
  showPager(pager, next);
}

/** @param {AuditRecord} record */
function recordView(record) {
  const { at, kind, action, by, request, reason, changes, unconfirmed } = record;
  const headline = element(
    "p",
    { className: "headline" },
    element("strong", {}, kind),
    badge(action),
    by && element("span", {}, "by ", name(by)),
    unconfirmed && badge("begun, and may not have finished", "waiting"),
  );
  const details = element(
    "div",
    { className: "what" },
    headline,
    concerns(record),
    request && new FoldedText(request, DECEIVING).root,
    changes?.length ? new FoldedText(changes.join("\n")).root : null,
    reason && element("p", {}, element("span", { className: "muted" }, "Reason: "), element("bdi", {}, reason)),
  );
  return element("li", { className: "record" }, time(at), details);
}

/** @param {AuditRecord} record */
function concerns({ peers, subject, agents, taskId }) {
  const facts = {
    [peers.length > 1 ? "Peers" : "Peer"]: peers.join(", "),
    Subject: subject && name(subject),
    [agents.length > 1 ? "Agents" : "Agent"]: agents.join(", "),
    Task: taskId && element("a", { href: href({ task: taskId }) }, taskId),
  };
  const known = Object.entries(facts).filter(([, value]) => value);
  return element("dl", { className: "facts" }, ...known.map(([term, value]) => definition(term, value)));
}
