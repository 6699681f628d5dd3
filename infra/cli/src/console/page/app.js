// Starts the page, and shows what the address names.

/** @import { Fields } from "./api.js" */

import { here, href, watchAddress } from "./address.js";
import { approvalsPoll, setUpApprovals } from "./approvals.js";
import { setUpAudit, showAudit } from "./audit.js";
import { byId, find } from "./dom.js";
import { setUpNewTask } from "./new-task.js";
import { onOverview, overviewPoll } from "./overview.js";
import { secret } from "./secret.js";
import { lastOpenedRow, refreshTaskList, setUpTaskList, showTaskList } from "./task-list.js";
import { TaskView } from "./task.js";
import { showTenant } from "./tenant.js";
import { setUpUsage, showUsage } from "./usage.js";

const VIEWS = ["tasks", "approvals", "usage", "audit", "tenant"];

/** @type {TaskView | undefined} */
let openTask;
/** @type {Fields} */
let shown = {};

/** @param {Fields} place */
const viewOf = ({ view = "" }) => (VIEWS.includes(view) ? view : "tasks");

function show() {
  const place = (shown = here());
  const view = viewOf(place);
  const task = view === "tasks" ? place.task : undefined;
  // The style sheet chooses the panels by these two, and by the screen's width.
  document.body.dataset.view = view;
  document.body.classList.toggle("has-task", Boolean(task));
  for (const name of VIEWS) byId(`to-${name}`).ariaCurrent = name === view ? "page" : null;
  // A view's tab leads back to its filters.
  find(`#to-${view}`, HTMLAnchorElement).href = href({ ...place, task: "" });
  document.title = `${byId(`${view}-title`).textContent} · a2a-gateway console`;

  showTaskList();
  showTask(task === "new" ? undefined : task);
  showUsage();
  showAudit();
}

/** @param {string | undefined} id */
function showTask(id) {
  if (openTask?.id !== id) {
    openTask?.poll.stop();
    openTask?.root.remove();
    openTask = id ? new TaskView(id, refreshLists) : undefined;
    if (openTask) byId("detail").append(openTask.root);
  }
  byId("new-task").hidden = Boolean(openTask);
  find("#new-task .back", HTMLAnchorElement).href = href({ ...here(), task: "" });
  openTask?.show();
  openTask?.poll.start();
}

function refreshLists() {
  refreshTaskList();
  approvalsPoll.start();
}

function move() {
  const from = shown;
  const hadApprovals = byId("approvals").checkVisibility();
  show();
  if (viewOf(shown) === "tenant") overviewPoll.start();
  if (!hadApprovals && byId("approvals").checkVisibility()) approvalsPoll.start();
  focusAfterMove(from, shown);
}

/**
 * Takes the keyboard and the screen to what was opened. A filter keeps the focus.
 * @type {(from: Fields, to: Fields) => void}
 */
function focusAfterMove(from, to) {
  const view = viewOf(to);
  const isFiltering = document.activeElement?.closest(".filters");
  const row = view === "tasks" && from.task && !to.task && lastOpenedRow();
  if (isFiltering && view === viewOf(from) && from.task === to.task) return;
  if (row) return row.focus();
  const isForTask = view === "tasks" && to.task && from.before === to.before;
  const heading = isForTask ? find("h2", HTMLElement, openTask?.root ?? byId("new-task")) : byId(`${view}-title`);
  heading.focus({ preventScroll: true });
  scrollTo(0, 0);
}

secret.take();
setUpApprovals();
setUpTaskList();
setUpNewTask();
setUpUsage();
setUpAudit();
onOverview(showTenant);
onOverview(() => openTask?.show());
watchAddress(move);
// A change of width can bring the list into view, or take it out.
new ResizeObserver(showTaskList).observe(byId("tasks"));

show();
overviewPoll.start();
approvalsPoll.start();
