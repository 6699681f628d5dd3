// The requests that wait, and what became of those that this page has shown.

/** @import { Approval } from "./api.js" */

import { href } from "./address.js";
import { Refusal, get } from "./api.js";
import { ApprovalCard } from "./approval-card.js";
import { byId, element, setContent } from "./dom.js";
import { badge, count, name, route, time } from "./format.js";
import { Poll, claim } from "./poll.js";

const POLL_MS = 3_000;
/** While only their number is in view. */
const COUNT_POLL_MS = 15_000;
const OUTCOMES_SHOWN = 10;

const panel = byId("approvals");
const list = byId("approval-cards");
const outcomes = byId("outcomes");

/** @type {Map<string, ApprovalCard>} The requests that are open, as far as this page knows. */
const cards = new Map();
/** @type {Set<ApprovalCard>} Closed, but kept in place while a mouse is over the panel. */
const leaving = new Set();
/** @type {Set<string>} A list that was read just before a decision still has its request. */
const closed = new Set();

export const approvalsPoll = new Poll(read);

export function setUpApprovals() {
  panel.onpointerleave = removeLeaving;
  const moves = new ResizeObserver(rearmMoved);
  for (const cause of [list, byId("top")]) moves.observe(cause);
}

/** @param {AbortSignal} unwanted */
async function read(unwanted) {
  /** @type {{ waiting: Approval[], elsewhere: Record<string, number> }} */
  const { waiting, elsewhere } = await get(["approvals"], {}, unwanted);
  // New cards go last, so that none moves.
  for (const approval of waiting) {
    const id = approval.approvalId;
    if (cards.has(id) || closed.has(id)) continue;
    const card = new ApprovalCard(approval, decidedHere);
    cards.set(id, card);
    list.append(card.root);
  }
  showCount();
  showElsewhere(elsewhere);

  const listed = new Set(waiting.map(({ approvalId }) => approvalId));
  for (const [id, card] of cards) {
    if (listed.has(id)) card.block("");
    else if (!card.isDeciding) await askAfter(card, unwanted);
  }
  // After a tap, `:hover` stays true with no pointer there.
  if (!(matchMedia("(hover: hover)").matches && panel.matches(":hover"))) removeLeaving();
  return panel.checkVisibility() ? POLL_MS : COUNT_POLL_MS;
}

/**
 * Learns why a request has left the list.
 * @type {(card: ApprovalCard, unwanted: AbortSignal) => Promise<void>}
 */
async function askAfter(card, unwanted) {
  try {
    /** @type {Approval} */
    const approval = await get(["approvals", card.approval.approvalId], {}, unwanted);
    if (approval.outcome !== "waiting") close(approval, outcomeInWords(approval));
    else card.block("Its task is being canceled. If the agent refuses, you can decide it.");
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    close(card.approval, error.message);
  }
}

/** @param {Approval} approval */
function decidedHere(approval) {
  close(approval, outcomeInWords(approval));
  removeLeaving();
}

/** @type {(approval: Approval, words: string) => void} */
function close(approval, words) {
  const card = cards.get(approval.approvalId);
  if (!card) return;
  cards.delete(approval.approvalId);
  if (approval.outcome !== "waiting") closed.add(approval.approvalId);
  leaving.add(card);
  card.block(words);
  outcomes.prepend(outcomeView(approval, words));
  outcomes.children[OUTCOMES_SHOWN]?.remove();
}

function removeLeaving() {
  for (const { root } of leaving) {
    // The next card takes the focus, not its button, so that a second Enter decides nothing.
    const heir = root.nextElementSibling ?? byId("approvals-title");
    if (root.matches(":focus-within") && heir instanceof HTMLElement) heir.focus();
    root.remove();
  }
  leaving.clear();
  showCount();
  rearmMoved();
}

function rearmMoved() {
  for (const card of cards.values()) card.rearmIfMoved();
}

/** @param {Approval} approval */
function outcomeInWords({ outcome, decidedBy }) {
  if (outcome === "lapsed") return "Lapsed: its task ended, or the agent stopped waiting.";
  if (decidedBy === "the deadline") return "Expired: denied by the deadline.";
  return `${outcome === "approved" ? "Approved" : "Denied"} by ${decidedBy}.`;
}

/** @type {(approval: Approval, words: string) => HTMLElement} */
function outcomeView(approval, words) {
  const { taskId, request, outcome, decidedAt, reason } = approval;
  const link = element("a", { href: href({ task: taskId }) }, route(approval));
  const view = element(
    "li",
    { className: "outcome" },
    element("div", { className: "headline" }, link, decidedAt && time(decidedAt)),
    element("code", {}, name(request)),
    element("p", { className: "verdict" }, words),
    reason && element("p", { className: "muted" }, "Reason: ", element("bdi", {}, reason)),
  );
  view.dataset.tone = outcome;
  return view;
}

function showCount() {
  setContent(byId("approvals-count"), cards.size > 0 && badge(String(cards.size), "waiting"));
  setContent(byId("approvals-hint"), !list.children.length && claim("Nothing is waiting."));
}

/** @param {Record<string, number>} elsewhere */
function showElsewhere(elsewhere) {
  const notes = Object.entries(elsewhere).map(([tenant, amount]) =>
    element("p", {}, `Tenant ${tenant} has ${count(amount, "request")} waiting. Open its console with `,
      element("code", {}, `--tenant ${tenant}`), "."));
  setContent(byId("elsewhere"), ...notes);
}
