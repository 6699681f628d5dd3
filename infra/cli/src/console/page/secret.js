// The launch secret. It is in localStorage, so that the page's addresses work in other tabs.

import { byId } from "./dom.js";

const KEY = "secret";
const IN_FRAGMENT = /^#([0-9a-f]{64})$/;

export const secret = {
  value: "",
  isRefused: false,

  /** Moves it out of the address bar and the history. */
  take() {
    const given = IN_FRAGMENT.exec(location.hash)?.[1];
    if (given) localStorage.setItem(KEY, given);
    history.replaceState(null, "", location.pathname + location.search);
    this.value = localStorage.getItem(KEY) ?? "";

    // A new launch's address may be pasted into this tab, or opened in another.
    addEventListener("hashchange", () => location.reload());
    addEventListener("storage", ({ key }) => key === KEY && location.reload());
  },

  refused() {
    this.isRefused = true;
    byId("console").hidden = true;
    byId("locked").hidden = false;
  },
};
