// Forms' values, and the filters and page links that change the address.

/** @import { Fields } from "./api.js" */

import { go, here, href } from "./address.js";
import { element, find, setContent } from "./dom.js";
import { onOverview } from "./overview.js";
import { withoutUnseen } from "./unseen.js";

/**
 * @param {HTMLFormElement} form
 * @returns {Fields}
 */
export const valuesOf = (form) =>
  Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value)]));

/**
 * @param {HTMLFormElement} form
 * @param {Fields} values
 */
export function fill(form, values) {
  for (const control of form.elements) {
    const hasValue = control instanceof HTMLInputElement || control instanceof HTMLTextAreaElement;
    if (control instanceof HTMLSelectElement) choose(control, values[control.name] ?? "");
    // Setting a date that is being typed, even to itself, would restart the typing.
    else if (hasValue && control.value !== (values[control.name] ?? "")) control.value = values[control.name] ?? "";
  }
}

/**
 * An address or a draft may name what the list does not have, or not yet.
 * @type {(select: HTMLSelectElement, value: string) => void}
 */
function choose(select, value) {
  if (value && ![...select.options].some((option) => option.value === value)) {
    select.add(new Option(withoutUnseen(value), value));
  }
  if (value) select.value = value;
  else select.selectedIndex = 0;
}

/**
 * Replaces the options, except one that stands for no choice, and keeps what is chosen.
 * @type {(select: HTMLSelectElement, options: HTMLOptionElement[]) => void}
 */
export function offer(select, options) {
  const chosen = select.value;
  select.replaceChildren(...[...select.options].filter(({ value }) => !value), ...options);
  choose(select, chosen);
}

/**
 * Makes a form with `peer` and `agent` write its values to the address.
 * @param {HTMLFormElement} form
 */
export function useAsFilters(form) {
  form.onsubmit = (event) => event.preventDefault();
  form.onchange = () => {
    if (form.checkValidity()) go(href({ ...here(), ...valuesOf(form), before: "" }));
  };
  onOverview(({ peers, removedPeers, agents }) => {
    offer(find("[name=peer]", HTMLSelectElement, form), [
      ...peers.map(({ name, revoked }) => new Option(revoked ? `${name} (revoked)` : name, name)),
      ...removedPeers.map((name) => new Option(`${name} (removed)`, name)),
    ]);
    offer(find("[name=agent]", HTMLSelectElement, form), agents.map(({ id }) => new Option(id)));
  });
}

/**
 * @param {HTMLElement} pager
 * @param {string | null} next What `before` is for the next older page.
 */
export function showPager(pager, next) {
  const place = here();
  setContent(
    pager,
    place.before && element("a", { href: href({ ...place, before: "" }) }, "← Newest"),
    next && element("a", { href: href({ ...place, before: next }), className: "older" }, "Older →"),
  );
}
