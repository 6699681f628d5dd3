// The tenant: which one this is, whether it is on, and its peers, agents and approvers.

/** @import { Agent, Overview, Peer } from "./api.js" */

import { href } from "./address.js";
import { byId, element, setContent, table } from "./dom.js";
import { badge, count, number } from "./format.js";

/** @param {Overview} overview */
export function showTenant({ target, tenant, url, enabled, peers, removedPeers, agents, approvers }) {
  setContent(byId("target"), `${target} / ${tenant}`, !enabled && badge("disabled"));
  setContent(byId("tenant-url"), url);
  byId("disabled").hidden = enabled;

  const removed = removedPeers.map((name) => [peerLink(name), badge("removed"), "", "", "", "", "", ""]);
  const peerHeadings = ["Peer", "Status", "Calls with", "Reaches", "May approve", "Limits", "Webhooks", "Outbound URL"];
  setContent(byId("peers"), table(peerHeadings, [...peers.map((peer) => peerRow(peer, enabled)), ...removed]));
  setContent(byId("agents"), table(["Agent", "Backend", "Role", "Description", "URL"], agents.map(agentRow)));
  setContent(
    byId("approvers"),
    approvers.length
      ? table(["Approver", "Decides for"], approvers.map(({ name, agents }) => [name, agents.join(", ")]))
      : element("p", { className: "hint" }, "The config names no approvers."),
  );
}

/** @param {string} peer */
const peerLink = (peer) => element("a", { href: href({ peer }), title: "List its tasks" }, peer);

/** @type {(peer: Peer, isTenantEnabled: boolean) => (Node | string | null)[]} */
function peerRow(peer, isTenantEnabled) {
  const { name, hasToken, identity, rateLimitPerMinute, maxTasksPerDay, maxTokensPerDay } = peer;
  return [
    peerLink(name),
    status(peer, isTenantEnabled),
    list([hasToken && "a token", identity && `JWTs of ${identity.issuer}`]),
    list(peer.agents),
    list(peer.mayApprove),
    list([
      rateLimitPerMinute && `${number(rateLimitPerMinute)} a minute`,
      maxTasksPerDay && `${count(maxTasksPerDay, "task")} a day`,
      maxTokensPerDay && `${count(maxTokensPerDay, "token")} a day`,
    ]),
    list(peer.webhooks),
    peer.url,
  ];
}

/** @type {(peer: Peer, isTenantEnabled: boolean) => HTMLElement} */
function status({ inbound, revoked }, isTenantEnabled) {
  if (revoked) return badge("revoked");
  if (!inbound) return badge("outbound only");
  return isTenantEnabled ? badge("active") : badge("tenant disabled", "disabled");
}

/** @param {Agent} agent */
const agentRow = (agent) => [
  agent.id,
  agent.backend,
  list([agent.default && "default", agent.exposed && "exposed"]),
  agent.description && element("bdi", {}, agent.description),
  agent.url,
];

/** @param {unknown[]} items */
const list = (items) => items.filter(Boolean).join(", ");
