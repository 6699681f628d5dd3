// The console page. Text from peers and agents reaches the document only as text nodes.

/**
 * @typedef {{ name: string, inbound: boolean, hasToken: boolean, agents: string[], mayApprove: string[],
 *   webhooks: string[], rateLimitPerMinute: number, url?: string | null }} Peer
 * @typedef {{ id: string, backend: string, description?: string | null, exposed: boolean,
 *   default: boolean, url?: string | null }} Agent
 * @typedef {{ target: string, tenant: string, url: string, peers: Peer[], agents: Agent[] }} Overview
 * @typedef {{ id: string, peer: string, subject?: string, agent: string, contextId: string,
 *   state: string, created: string, updated: string }} Task
 * @typedef {{ seq: number, at: string, kind: string, text: string, artifactId?: string,
 *   append?: boolean }} Moment
 * @typedef {Task & { seq: number, events: Moment[] }} TaskDetail
 * @typedef {{ approvalId: string, taskId: string, peer: string, subject?: string, agent: string,
 *   request: string, parts: { raw?: string, filename?: string }[], deadline: string,
 *   outcome: string }} Approval
 */

const TASK_POLL_MS = 500;
const LIST_POLL_MS = 3_000;
const OVERVIEW_POLL_MS = 30_000;
/** How long a request's buttons ignore clicks after they appear or move. */
const ARMING_MS = 700;
const LIST_LIMIT = 50;
const FINISHED = new Set(["completed", "failed", "canceled", "rejected"]);
/** Characters that show as nothing, pass for a space, or reorder their neighbours. */
const UNSEEN = /((?![ \n\t])[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/u;

// ---- The document

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 * @param {ParentNode} within
 */
function find(selector, type, within = document) {
  const found = within.querySelector(selector);
  if (!(found instanceof type)) throw new Error(`The page has no ${selector}.`);
  return found;
}

/** @param {string} id */
const byId = (id) => find(`#${id}`, HTMLElement);

/** @type {(within: ParentNode, name: string) => HTMLElement} */
const field = (within, name) => find(`[data-field="${name}"]`, HTMLElement, within);

/** @param {string} id */
const fromTemplate = (id) =>
  find("*", HTMLElement, document.importNode(find(`#${id}`, HTMLTemplateElement).content, true));

/** @type {(tag: string, text: string) => HTMLElement} */
const element = (tag, text) => Object.assign(document.createElement(tag), { textContent: text });

/**
 * Leaves unchanged text alone, since rewriting it would drop a selection.
 * @type {(node: Node, text: string) => void}
 */
const setText = (node, text) => {
  if (node.textContent !== text) node.textContent = text;
};

/**
 * Keeps the common start, and a selection in it: a final answer mostly repeats what was streamed.
 * @type {(node: Text, text: string) => void}
 */
const rewrite = (node, text) => {
  const before = node.data;
  let same = 0;
  while (same < before.length && before[same] === text[same]) same += 1;
  node.replaceData(same, before.length - same, text.slice(same));
};

/** @type {(within: ParentNode, texts: Record<string, string>) => void} */
const fill = (within, texts) => {
  for (const [name, text] of Object.entries(texts)) setText(field(within, name), text);
};

/** @type {(within: ParentNode, name: string, at: string) => void} */
const fillTime = (within, name, at) => {
  const date = new Date(at);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString([], { month: "short", day: "numeric" })} `;
  const node = field(within, name);
  setText(node, day + date.toLocaleTimeString([], { hourCycle: "h23" }));
  node.title = at;
  node.setAttribute("datetime", at);
};

/** @param {{ peer: string, subject?: string, agent: string }} ends */
const route = ({ peer, subject, agent }) =>
  `${subject ? `${peer} ${JSON.stringify(subject)}` : peer} → ${agent}`;

/** @type {(within: ParentNode, task: Task) => void} */
const fillTask = (within, task) => {
  fill(within, { route: route(task), state: task.state, id: task.id });
  field(within, "state").dataset.tone = task.state;
};

/**
 * The text as nodes, with each unseen character spelled out.
 * @param {string} text
 */
const revealed = (text) => {
  const nodes = new DocumentFragment();
  text.split(UNSEEN).forEach((piece, index) => {
    const code = () => piece.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0");
    nodes.append(index % 2 ? element("mark", `U+${code()}`) : piece);
  });
  return nodes;
};

/**
 * A link that saves an inline file. Its type is withheld, so that the browser never shows it.
 * @type {(base64: string, name: string) => HTMLElement}
 */
const download = (base64, name) => {
  const href = `data:application/octet-stream;base64,${base64}`;
  const link = Object.assign(document.createElement("a"), { href, download: name });
  link.append("Save ", revealed(name));
  return link;
};

/** @type {(select: HTMLSelectElement, names: string[], blank?: string) => void} */
const setOptions = (select, names, blank) => {
  const chosen = select.value;
  const options = names.map((name) => new Option(name, name, false, name === chosen));
  select.replaceChildren(...(blank ? [new Option(blank, "")] : []), ...options);
};

// ---- The API

/** Moves the secret out of the address bar and the history, and keeps it for this tab. */
function takeSecret() {
  if (location.hash.length <= 1) return;
  sessionStorage.setItem("secret", location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
}

let isLocked = false;

/**
 * @param {string} path
 * @param {object} [body] Makes it a POST.
 * @returns {Promise<any>}
 */
async function api(path, body) {
  const secret = encodeURIComponent(sessionStorage.getItem("secret") ?? "");
  const response = await fetch(`/api/${path}`, {
    method: body ? "POST" : "GET",
    headers: { Authorization: `Bearer ${secret}`, "Content-Type": "application/json" },
    body: JSON.stringify(body),
  }).catch(() => {
    throw new Error("The console does not answer. Is “a2a-gateway console” still running?");
  });
  if (response.ok) return response.json();
  if (response.status === 401) {
    isLocked = true;
    byId("console").hidden = true;
    byId("locked").hidden = false;
  }
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.error ?? `The console answered HTTP ${response.status}.`);
}

/** @param {unknown} error */
const reason = (error) => (error instanceof Error ? error.message : String(error));

/** @type {Map<Function, string>} */
const troubles = new Map();

/**
 * Repeats `refresh`, one call at a time. The result asks for a call at once.
 * @param {() => Promise<void>} refresh
 * @param {number} everyMs
 */
function poll(refresh, everyMs) {
  let wake = () => {};
  (async () => {
    while (!isLocked) {
      const woken = new Promise((resolve) => (wake = () => resolve(undefined)));
      await refresh().then(
        () => troubles.delete(refresh),
        (error) => troubles.set(refresh, reason(error)),
      );
      setText(byId("trouble"), isLocked ? "" : [...new Set(troubles.values())].join(" "));
      const pauseMs = troubles.has(refresh) ? LIST_POLL_MS : everyMs;
      await Promise.race([woken, new Promise((resolve) => setTimeout(resolve, pauseMs))]);
    }
  })();
  return () => wake();
}

/**
 * Runs what a button asked for, once. `aria-disabled` keeps the focus, which `disabled` would drop.
 * @param {HTMLElement} button
 * @param {HTMLElement} errorLine
 * @param {() => Promise<void>} action
 */
async function act(button, errorLine, action) {
  if (button.ariaDisabled === "true") return;
  button.ariaDisabled = "true";
  setText(errorLine, "");
  try {
    await action();
  } catch (error) {
    setText(errorLine, reason(error));
  }
  button.ariaDisabled = null;
}

// ---- The open task

class TaskView {
  root = fromTemplate("task-detail");
  seq = 0;
  isFinished = false;
  /** @type {Map<string, Text>} */
  artifacts = new Map();

  /** @param {string} id */
  constructor(id) {
    this.id = id;
    const cancel = field(this.root, "cancel");
    cancel.onclick = () =>
      act(cancel, field(this.root, "error"), async () => {
        await api(`tasks/${id}/cancel`, {});
      });
  }

  async refresh() {
    /** @type {TaskDetail} */
    const task = await api(`tasks/${this.id}?after=${this.seq}`);
    const pane = byId("detail");
    // Follow the output only for a reader who is at its end and is not selecting.
    const isAtEnd = pane.scrollHeight - pane.scrollTop - pane.clientHeight < 8;
    const follows = this.seq > 0 && isAtEnd && getSelection()?.type !== "Range";
    const hasMoved = field(this.root, "state").textContent !== task.state;

    for (const moment of task.events) {
      if (moment.kind === "output") this.addOutput(moment);
      else this.addMoment(moment);
    }
    this.seq = task.seq;
    this.isFinished = FINISHED.has(task.state);
    const noOutput = this.isFinished ? "This task gave no output." : "No output yet.";
    fillTask(this.root, task);
    fill(this.root, { context: task.contextId, "no-output": this.artifacts.size ? "" : noOutput });
    field(this.root, "cancel").hidden = this.isFinished;

    if (follows && task.events.length && this.root.isConnected) pane.scrollTop = pane.scrollHeight;
    if (hasMoved) refreshTasks();
    if (task.events.some(({ kind }) => kind === "approval")) refreshApprovals();
  }

  /** @param {Moment} moment */
  addMoment({ at, kind, text }) {
    const item = fromTemplate("moment");
    item.dataset.kind = kind;
    fillTime(item, "at", at);
    fill(item, { kind });
    field(item, "text").append(kind === "approval" ? revealed(text) : text);
    field(this.root, "timeline").append(item);
  }

  /** @param {Moment} moment */
  addOutput({ artifactId = "", append, text }) {
    let shown = this.artifacts.get(artifactId);
    if (!shown) {
      shown = field(this.root, "output").appendChild(element("pre", "")).appendChild(new Text());
      this.artifacts.set(artifactId, shown);
    }
    if (append === false) rewrite(shown, text);
    else shown.appendData(text);
  }
}

/** @type {TaskView | undefined} */
let openTask;

/** @param {string} id */
function showTask(id) {
  if (openTask?.id === id) return;
  openTask = new TaskView(id);
  byId("detail").replaceChildren(openTask.root);
  markOpenRow();
  refreshOpenTask();
}

async function loadOpenTask() {
  if (openTask && !openTask.isFinished && !document.hidden) await openTask.refresh();
}

// ---- The task list

const peerFilter = find("#filter-peer", HTMLSelectElement);
const stateFilter = find("#filter-state", HTMLSelectElement);
/** @type {Map<string, HTMLElement>} */
const taskRows = new Map();

function markOpenRow() {
  for (const [id, row] of taskRows) {
    find("button", HTMLElement, row).ariaCurrent = String(id === openTask?.id);
  }
}

/** @param {Task} task */
function newTaskRow({ id }) {
  const row = fromTemplate("task-row");
  row.onclick = () => showTask(id);
  taskRows.set(id, row);
  return row;
}

async function loadTasks() {
  if (document.hidden) return;
  const filters = [["peer", peerFilter.value], ["state", stateFilter.value]].filter(([, value]) => value);
  /** @type {Task[]} */
  const tasks = await api(`tasks?${new URLSearchParams(filters)}`);

  // Rows are kept, and ordered by a time that never changes, since moving one drops its focus.
  tasks.sort((a, b) => Date.parse(b.created) - Date.parse(a.created) || a.id.localeCompare(b.id));
  for (const [id, row] of taskRows) {
    if (tasks.some((task) => task.id === id)) continue;
    row.remove();
    taskRows.delete(id);
  }
  const list = byId("tasks");
  tasks.forEach((task, index) => {
    const row = taskRows.get(task.id) ?? newTaskRow(task);
    if (list.children[index] !== row) list.insertBefore(row, list.children[index] ?? null);
    fillTask(row, task);
    fillTime(row, "created", task.created);
  });
  markOpenRow();

  const none = filters.length ? "No task matches these filters." : "No tasks yet. Send a test task below.";
  const more = tasks.length < LIST_LIMIT ? "" : `These ${LIST_LIMIT} changed last. Filter to see others.`;
  setText(byId("tasks-hint"), tasks.length ? more : none);
}

// ---- Approvals

class ApprovalCard {
  root = fromTemplate("approval");
  isSettled = false;
  isDeciding = false;
  /** @type {number | undefined} */
  arming;

  /** @param {Approval} approval */
  constructor(approval) {
    this.id = approval.approvalId;
    fill(this.root, { route: route(approval) });
    fillTime(this.root, "deadline", approval.deadline);
    field(this.root, "request").append(revealed(approval.request));
    for (const { raw, filename = "file" } of approval.parts) {
      if (raw) field(this.root, "files").append(download(raw, filename), " ");
    }
    field(this.root, "open").onclick = () => showTask(approval.taskId);
    for (const decision of ["approve", "deny"]) {
      field(this.root, decision).onclick = () => this.decide(decision);
    }
    this.rearm();
  }

  get isReady() {
    return !this.isSettled && !this.isDeciding && this.arming === undefined;
  }

  showReadiness() {
    for (const decision of ["approve", "deny"]) {
      field(this.root, decision).ariaDisabled = String(!this.isReady);
    }
  }

  /** A click that was on its way when this card appeared or moved was meant for something else. */
  rearm() {
    clearTimeout(this.arming);
    this.arming = setTimeout(() => {
      this.arming = undefined;
      this.showReadiness();
    }, ARMING_MS);
    this.showReadiness();
  }

  /** @param {string} outcome */
  settle(outcome) {
    this.isSettled = true;
    this.root.dataset.settled = "";
    fill(this.root, { outcome });
    this.showReadiness();
  }

  /** @param {string} decision */
  async decide(decision) {
    if (!this.isReady) return;
    this.isDeciding = true;
    this.showReadiness();
    try {
      /** @type {Approval} */
      const { outcome } = await api(`approvals/${encodeURIComponent(this.id)}`, { decision });
      this.settle(`Request ${outcome}`);
    } catch (error) {
      fill(this.root, { error: reason(error) });
      for (const card of approvalCards.values()) card.rearm();
    }
    this.isDeciding = false;
    this.showReadiness();
    refreshApprovals();
  }
}

/** @type {Map<string, ApprovalCard>} */
const approvalCards = new Map();

async function loadApprovals() {
  /** @type {Approval[]} */
  const waiting = await api("approvals");

  // New cards go last, and settled ones stay while the operator is in the panel, so none moves.
  const isInUse = byId("approvals-panel").matches(":hover, :has(:focus-visible)");
  for (const [id, card] of approvalCards) {
    if (card.isDeciding || waiting.some(({ approvalId }) => approvalId === id)) continue;
    if (!card.isSettled) {
      card.settle("No longer waiting");
    } else if (!isInUse) {
      card.root.remove();
      approvalCards.delete(id);
      for (const moved of approvalCards.values()) moved.rearm();
    }
  }
  for (const approval of waiting.filter(({ approvalId }) => !approvalCards.has(approvalId))) {
    const card = new ApprovalCard(approval);
    approvalCards.set(card.id, card);
    byId("approvals").append(card.root);
  }

  const none = "Nothing is waiting. When an agent asks before it acts, its request appears here.";
  setText(byId("approvals-hint"), approvalCards.size ? "" : none);
  setText(byId("approvals-count"), waiting.length ? `${waiting.length} waiting` : "");
  document.title = `${waiting.length ? `(${waiting.length}) ` : ""}a2a-gateway console`;
}

// ---- Peers, agents and the send box

const sendPeer = find("#send-peer", HTMLSelectElement);
const sendAgent = find("#send-agent", HTMLSelectElement);
/** @type {Overview | undefined} */
let overview;

/** @type {(id: string, rows: (string | null | undefined)[][]) => void} */
const setRows = (id, rows) => {
  const body = find(`#${id}`, HTMLTableSectionElement);
  body.replaceChildren();
  for (const cells of rows) body.insertRow().append(...cells.map((text) => element("td", text || "–")));
};

function offerAgents() {
  const peer = overview?.peers.find(({ name }) => name === sendPeer.value);
  setOptions(sendAgent, peer?.agents ?? [], "As routed");
}

async function loadOverview() {
  if (overview && document.hidden) return;
  /** @type {Overview} */
  const fresh = await api("overview");
  if (JSON.stringify(fresh) === JSON.stringify(overview)) return;
  overview = fresh;
  const { target, tenant, url, peers, agents } = fresh;
  fill(byId("target"), { target, tenant, url });
  byId("target").hidden = false;

  setRows("peers", peers.map((peer) => [
    peer.name,
    peer.inbound ? peer.agents.join(", ") : "outbound only",
    peer.mayApprove.join(", "),
    String(peer.rateLimitPerMinute || "no limit"),
    peer.webhooks.join(", "),
    peer.url,
  ]));
  setRows("agents", agents.map((agent) => [
    agent.id,
    agent.backend,
    [agent.default && "default", agent.exposed && "exposed"].filter(Boolean).join(", "),
    agent.description,
    agent.url,
  ]));
  setText(byId("peers-hint"), peers.length ? "" : "No peers. Add one to the config and run “a2a-gateway apply”.");

  const callers = peers.filter(({ inbound }) => inbound).map(({ name }) => name);
  setOptions(peerFilter, callers, "All peers");
  setOptions(sendPeer, peers.filter(({ hasToken }) => hasToken).map(({ name }) => name));
  offerAgents();
}

async function sendTestTask() {
  const message = find("#send-text", HTMLTextAreaElement);
  const text = message.value;
  const contextId = find("#send-context", HTMLInputElement).value.trim() || undefined;
  const { id } = await api("send", { peer: sendPeer.value, agent: sendAgent.value || undefined, text, contextId });
  if (message.value === text) message.value = "";
  showTask(id);
}

// ---- Start

takeSecret();
const refreshOverview = poll(loadOverview, OVERVIEW_POLL_MS);
const refreshTasks = poll(loadTasks, LIST_POLL_MS);
const refreshApprovals = poll(loadApprovals, LIST_POLL_MS);
const refreshOpenTask = poll(loadOpenTask, TASK_POLL_MS);

peerFilter.onchange = stateFilter.onchange = refreshTasks;
sendPeer.onchange = offerAgents;
byId("send").onsubmit = (event) => {
  event.preventDefault();
  act(byId("send-button"), byId("send-error"), sendTestTask);
};
// A hidden tab polls only for approvals, which its title counts.
document.onvisibilitychange = () => {
  for (const refresh of [refreshOverview, refreshTasks, refreshOpenTask]) refresh();
};
// Pasting a new launch's address into this tab changes only the fragment.
onhashchange = () => location.reload();
