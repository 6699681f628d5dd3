// The form for a test task.

import { byId, find, setContent } from "./dom.js";
import { offer } from "./forms.js";
import { onOverview, overview } from "./overview.js";
import { SendForm } from "./send.js";

const form = find("#new-task form", HTMLFormElement);
const peerChoice = find("[name=peer]", HTMLSelectElement, form);
const agentChoice = find("[name=agent]", HTMLSelectElement, form);

function offerAgents() {
  const peer = overview?.peers.find(({ name }) => name === peerChoice.value);
  offer(agentChoice, (peer?.agents ?? []).map((id) => new Option(id)));
}

export function setUpNewTask() {
  new SendForm(form, "new");
  peerChoice.oninput = () => {
    agentChoice.value = "";
    offerAgents();
  };
  onOverview(({ peers }) => {
    const senders = peers.filter(({ hasToken }) => hasToken);
    offer(peerChoice, senders.map(({ name, revoked }) =>
      Object.assign(new Option(revoked ? `${name} (revoked)` : name, name), { disabled: Boolean(revoked) })));
    offerAgents();
    setContent(byId("no-sender"), !senders.length && "No peer has a token, so the console cannot send as one.");
  });
}
