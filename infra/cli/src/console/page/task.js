// One task: its timeline and output as they arrive, and what the operator can do to it.

/** @import { Fields, Task, TaskEvent } from "./api.js" */

import { act } from "./action.js";
import { here, href } from "./address.js";
import { get, post } from "./api.js";
import { byId, element, field, find, fromTemplate, setContent } from "./dom.js";
import { FoldedList, FoldedText } from "./fold.js";
import { badge, number, route, time } from "./format.js";
import { Output } from "./output.js";
import { overview } from "./overview.js";
import { partList } from "./parts.js";
import { Poll } from "./poll.js";
import { SendForm } from "./send.js";
import { ACTING, DECEIVING } from "./unseen.js";

const RUNNING_POLL_MS = 1_000;
const PAUSED_POLL_MS = 3_000;
const FIRST_EVENTS = 10;
const LAST_EVENTS = 15;
const FINISHED = new Set(["completed", "failed", "canceled", "rejected"]);

export class TaskView {
  root = fromTemplate("task");
  poll = new Poll(
    (unwanted) => this.#read(unwanted),
    (words) => setContent(this.#field("hint"), words),
  );
  /** @type {Task | undefined} */
  #task;
  /** @type {TaskEvent[]} All but the output. */
  #events = [];
  /** @type {FoldedList<TaskEvent>} */
  #timeline = new FoldedList(FIRST_EVENTS, (event) => eventView(event, this.#task?.created), LAST_EVENTS);
  #output = new Output();
  #onChange;

  /**
   * @param {string} id
   * @param {() => void} onChange Called when the task has changed in a way that the lists show.
   */
  constructor(id, onChange) {
    this.id = id;
    this.#onChange = onChange;
    this.#field("timeline").append(this.#timeline.root);
    this.#field("output").append(this.#output.root);
    const cancel = this.#field("cancel");
    cancel.onclick = () => act(cancel, this.#field("error"), () => this.#cancel());
    this.#field("to-question").onclick = () => this.#goToQuestion();
    new SendForm(find("form", HTMLFormElement, this.root), id, () => this.#destination());
  }

  /** @param {string} name */
  #field(name) {
    return field(this.root, name);
  }

  /** @param {AbortSignal} unwanted */
  async #read(unwanted) {
    const before = this.#task;
    /** @type {Task} */
    const task = await get(["tasks", this.id], { after: before && String(before.seq) }, unwanted);
    this.#task = task;
    this.#add(task.events);
    this.show();

    if (before && (before.state !== task.state || task.events.some(({ kind }) => kind === "approval"))) {
      // A cancel that failed is old news beside the new state.
      setContent(this.#field("error"));
      this.#onChange();
    }
    if (!FINISHED.has(task.state)) return task.waitsFor ? PAUSED_POLL_MS : RUNNING_POLL_MS;
  }

  /** @param {TaskEvent[]} events */
  #add(events) {
    if (!events.length) return;
    this.#output.add(events.filter(({ kind }) => kind === "output"));
    this.#events = this.#events.concat(events.filter(({ kind }) => kind !== "output"));
    this.#timeline.set(this.#events);

    // A question is repeated beside the field for its answer.
    const status = events.findLast(({ kind }) => kind === "status");
    if (!status) return;
    const isQuestion = status.state === "input-required";
    this.#field("question").replaceChildren(isQuestion ? partList(status.parts ?? []) : "");
  }

  /** Shows all that depends on the address or the overview too. */
  show() {
    const place = here();
    find("a.back", HTMLAnchorElement, this.root).href = href({ ...place, task: "" });
    const task = this.#task;
    if (!task) return;
    const isFinished = FINISHED.has(task.state);
    setContent(this.#field("hint"));
    this.#field("body").hidden = false;
    setContent(this.#field("route"), route(task));
    const isCanceling = task.cancelRequested && !isFinished;
    setContent(this.#field("state"), badge(task.state), isCanceling && badge("cancel requested"));
    this.#field("cancel").hidden = isFinished;
    this.#field("awaits-approval").hidden = task.waitsFor !== "approval";
    setContent(this.#field("no-output"), this.#output.isEmpty && (isFinished ? "This task gave none." : "None yet."));
    this.#showFacts(task);
    this.#showReply(task);
  }

  /** @param {Task} task */
  #showFacts({ id, peer, contextId, created, tokens }) {
    // Where the list and the task take turns, this link must lead to the list.
    const stays = byId("tasks").checkVisibility();
    const conversation = href({ peer, context: contextId, task: stays ? id : "" });
    setContent(this.#field("id"), id);
    setContent(this.#field("context"), element("a", { href: conversation, title: "List its tasks" }, contextId));
    setContent(this.#field("created"), time(created));
    setContent(
      this.#field("tokens"),
      tokens ? `${number(tokens.total)} (${number(tokens.input)} in, ${number(tokens.output)} out)` : "unknown",
    );
  }

  /** @param {Task} task */
  #showReply(task) {
    const isAsking = task.waitsFor === "answer";
    const obstacle = whyNoReply(task);
    this.#field("asks").hidden = this.#field("awaits-answer").hidden = !isAsking;
    find("form", HTMLFormElement, this.root).hidden = Boolean(obstacle);
    setContent(this.#field("no-reply"), obstacle);
    setContent(this.#field("prompt"), `${isAsking ? "Answer" : "Continue the conversation"} as ${task.peer}`);
  }

  #goToQuestion() {
    this.#field("asks").scrollIntoView();
    find("textarea", HTMLElement, this.root).focus({ preventScroll: true });
  }

  /** @returns {Fields} */
  #destination() {
    const { peer, agent, contextId, waitsFor } = this.#task ?? {};
    return { peer, agent, contextId, taskId: waitsFor === "answer" ? this.id : undefined };
  }

  async #cancel() {
    try {
      await post(["tasks", this.id, "cancel"]);
    } finally {
      if (this.root.isConnected) this.poll.start();
      this.#onChange();
    }
  }
}

/** @param {Task} task */
function whyNoReply({ peer, subject }) {
  if (subject != null) return "This task came with a JWT, so only its caller can continue it.";
  if (!overview) return undefined;
  const sender = overview.peers.find(({ name }) => name === peer);
  const lack = !sender ? "was removed" : sender.revoked ? "is revoked" : !sender.hasToken && "has no token";
  return lack ? `The peer ${peer} ${lack}, so this conversation cannot be continued from here.` : undefined;
}

/** @type {(event: TaskEvent, taskCreated?: string) => HTMLElement} */
function eventView({ at, kind, text, parts, state, cause }, taskCreated) {
  const unseen = kind === "approval" ? DECEIVING : ACTING;
  const label = state ? badge(state) : element("span", { className: "kind" }, kind);
  // A status without parts has only its state for a text.
  const words = parts ? partList(parts) : !state && text && new FoldedText(text, unseen).root;
  const view = element(
    "div",
    { className: "event" },
    element("div", { className: "when" }, time(at, taskCreated), label),
    element("div", { className: "what" }, words, cause && causeView(cause)),
  );
  view.dataset.kind = kind;
  return view;
}

/** @param {string} cause */
const causeView = (cause) =>
  element("blockquote", {}, element("span", { className: "muted" }, "The agent said:"), new FoldedText(cause).root);
