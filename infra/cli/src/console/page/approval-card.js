// One request that waits for a decision.

/** @import { Approval } from "./api.js" */

import { attempt } from "./action.js";
import { href } from "./address.js";
import { post } from "./api.js";
import { field, find, fromTemplate, setContent } from "./dom.js";
import { route, time } from "./format.js";
import { partList } from "./parts.js";
import { DECEIVING } from "./unseen.js";

/** How long the buttons ignore presses after they appear or move. */
const ARMING_MS = 700;
const DECISIONS = ["approve", "deny"];

export class ApprovalCard {
  root = fromTemplate("approval");
  isDeciding = false;
  /** Why it cannot be decided now, if it cannot. */
  #obstacle = "";
  /** @type {number | undefined} */
  #arming;
  #top = -1;
  #onDecided;

  /**
   * @param {Approval} approval
   * @param {(decided: Approval) => void} onDecided Called for a decision made on this card.
   */
  constructor(approval, onDecided) {
    this.approval = approval;
    this.#onDecided = onDecided;
    setContent(field(this.root, "route"), route(approval));
    setContent(field(this.root, "deadline"), time(approval.deadline));
    field(this.root, "request").append(partList(approval.parts, DECEIVING));
    find("a", HTMLAnchorElement, this.root).href = href({ task: approval.taskId });
    for (const decision of DECISIONS) field(this.root, decision).onclick = () => this.#press(decision);
  }

  /** @param {string} obstacle Empty if it can be decided again. */
  block(obstacle) {
    if (obstacle === this.#obstacle) return;
    // It keeps its height, so that the cards below stay where they are.
    this.root.style.minHeight = obstacle && `${this.root.getBoundingClientRect().height}px`;
    this.#obstacle = obstacle;
    this.root.classList.toggle("blocked", Boolean(obstacle));
    setContent(field(this.root, "obstacle"), obstacle);
    setContent(field(this.root, "error"));
    this.#rearm();
  }

  /** A press that was on its way when the buttons appeared or moved was meant for something else. */
  rearmIfMoved() {
    const top = field(this.root, "approve").offsetTop;
    if (top !== this.#top) this.#rearm();
    this.#top = top;
  }

  #rearm() {
    clearTimeout(this.#arming);
    this.#arming = setTimeout(() => {
      this.#arming = undefined;
      this.#showReadiness();
    }, ARMING_MS);
    this.#showReadiness();
  }

  get #isReady() {
    return !this.#obstacle && !this.isDeciding && this.#arming === undefined;
  }

  #showReadiness() {
    for (const decision of DECISIONS) field(this.root, decision).ariaDisabled = String(!this.#isReady);
  }

  /** @param {string} decision */
  async #press(decision) {
    if (!this.#isReady) return;
    const errorLine = field(this.root, "error");
    // What a request hides below its fold may be the part that matters.
    const fold = this.root.querySelector("[aria-expanded=false]");
    if (decision === "approve" && fold instanceof HTMLElement) {
      fold.click();
      return setContent(errorLine, "Some of this request was folded. Read it, then approve.");
    }
    this.isDeciding = true;
    this.#showReadiness();
    const reason = find("input", HTMLInputElement, this.root).value.trim() || undefined;
    await attempt(errorLine, async () => {
      this.#onDecided(await post(["approvals", this.approval.approvalId], { decision, reason }));
    });
    this.isDeciding = false;
    this.#showReadiness();
  }
}
