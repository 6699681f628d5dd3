// A form that sends a message as a peer. Its draft survives a reload, and is sent at most once.

/** @import { Fields } from "./api.js" */

import { act } from "./action.js";
import { go, taskHref } from "./address.js";
import { Outage, Refusal, post } from "./api.js";
import { field, setContent } from "./dom.js";
import { fill, valuesOf } from "./forms.js";

/**
 * @typedef {object} Draft
 * @property {Fields} values
 * @property {string} messageId The gateway makes one task of all sends with the same id.
 * @property {Fields} [sentTo] Where a send went that got no reply. The next goes there too, even
 *   if the question that it answered has closed since.
 */

export class SendForm {
  #form;
  #key;
  #destination;
  /** @type {Draft} */
  #draft;

  /**
   * @param {HTMLFormElement} form
   * @param {string} name What the draft is kept under.
   * @param {() => Fields} [destination] What the message needs beside the form's values.
   */
  constructor(form, name, destination = () => ({})) {
    this.#form = form;
    this.#key = `draft ${name}`;
    this.#destination = destination;
    this.#draft = JSON.parse(sessionStorage.getItem(this.#key) ?? "null") ?? this.#newDraft();
    fill(form, this.#draft.values);

    form.oninput = () => this.#keep(this.#newDraft());
    form.onkeydown = ({ key, ctrlKey, metaKey }) => {
      if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      act(field(form, "send"), field(form, "send-error"), () => this.#send());
    };
  }

  #newDraft() {
    return { values: valuesOf(this.#form), messageId: crypto.randomUUID() };
  }

  /** @param {Draft} draft */
  #keep(draft) {
    this.#draft = draft;
    try {
      sessionStorage.setItem(this.#key, JSON.stringify(draft));
    } catch {
      sessionStorage.removeItem(this.#key);
      setContent(field(this.#form, "send-error"), "This draft is too large to survive a reload.");
    }
  }

  async #send() {
    const { messageId, sentTo = this.#destination() } = this.#draft;
    const values = valuesOf(this.#form);
    const isUnedited = () => this.#draft.messageId === messageId;
    const given = Object.entries({ ...values, ...sentTo, messageId }).filter(([, value]) => value);
    this.#keep({ values, messageId, sentTo });

    const { id } = await post(["send"], Object.fromEntries(given)).catch((error) => {
      if (!(error instanceof Refusal)) throw new Outage(`${error.message} Sending it again makes no second task.`);
      if (isUnedited()) this.#keep({ values, messageId });
      throw error;
    });
    if (isUnedited()) {
      fill(this.#form, { peer: values.peer, agent: values.agent });
      this.#keep(this.#newDraft());
    }
    if (this.#form.checkVisibility()) go(taskHref(id));
  }
}
