// Finding and making elements. A string enters the document as text, with unseen characters marked.

import { revealed } from "./unseen.js";

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} type
 * @param {ParentNode} [within]
 */
export function find(selector, type, within = document) {
  const found = within.querySelector(selector);
  if (!(found instanceof type)) throw new Error(`The page has no ${selector}.`);
  return found;
}

/** @param {string} id */
export const byId = (id) => find(`#${id}`, HTMLElement);

/** @type {(within: ParentNode, name: string) => HTMLElement} */
export const field = (within, name) => find(`[data-field="${name}"]`, HTMLElement, within);

/** @param {string} id */
export const fromTemplate = (id) =>
  find("*", HTMLElement, document.importNode(find(`#${id}`, HTMLTemplateElement).content, true));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} [properties]
 * @param {Child[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(nodes(children));
  return made;
}

/** @param {Child[]} children */
function nodes(children) {
  const all = new DocumentFragment();
  for (const child of children) if (child) all.append(typeof child === "string" ? revealed(child) : child);
  return all;
}

/**
 * Leaves equal content alone: a rewrite would drop a selection, and be read out again.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function setContent(parent, ...children) {
  const [fresh, shown] = [nodes(children), parent.childNodes];
  const isSame = shown.length === fresh.childNodes.length &&
    [...shown].every((node, index) => node.isEqualNode(fresh.childNodes[index]));
  if (!isSame) parent.replaceChildren(fresh);
}

/**
 * Makes `wanted` the children, and keeps the focus if it is in one that moves.
 * @param {Element} parent
 * @param {Element[]} wanted
 */
export function arrange(parent, wanted) {
  const focused = document.activeElement;
  const kept = new Set(wanted);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  wanted.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
  if (focused instanceof HTMLElement && focused !== document.activeElement) focused.focus({ preventScroll: true });
}

/**
 * Each cell knows its heading, so that a narrow screen can show a row as a list.
 * @param {string[]} headings
 * @param {Child[][]} rows
 */
export function table(headings, rows) {
  /** @type {(content: Child, column: number) => HTMLElement} */
  const cell = (content, column) => {
    const made = column ? element("td", {}, content) : element("th", { scope: "row" }, content);
    made.dataset.heading = headings[column];
    return made;
  };
  const head = element("tr", {}, ...headings.map((heading) => element("th", { scope: "col" }, heading)));
  const body = rows.map((cells) => element("tr", {}, ...cells.map(cell)));
  return element("table", {}, element("thead", {}, head), element("tbody", {}, ...body));
}

/** @type {(term: string, value: Child) => HTMLElement} */
export const definition = (term, value) => element("div", {}, element("dt", {}, term), element("dd", {}, value));

/** @type {(label: string, onclick: () => void) => HTMLButtonElement} */
export const quietButton = (label, onclick) =>
  element("button", { type: "button", className: "quiet", onclick }, label);

/**
 * A button that saves a file. Its type is withheld, so that nothing in it runs in this origin.
 * @param {string} filename
 * @param {() => BlobPart} content
 */
export function saveButton(filename, content) {
  const onclick = () => {
    const href = URL.createObjectURL(new Blob([content()], { type: "application/octet-stream" }));
    element("a", { href, download: filename }).click();
    // The browser may ask where to save before it reads the blob.
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  return Object.assign(quietButton("Save", onclick), { ariaLabel: `Save ${filename}` });
}
