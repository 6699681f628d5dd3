// Long texts and long lists are drawn only as far as the reader asks.

import { arrange, element, quietButton, saveButton, setContent } from "./dom.js";
import { count, number } from "./format.js";
import { ACTING, revealed } from "./unseen.js";

const FOLD_CHARACTERS = 2_000;
const FOLD_LINES = 24;
/** An unfolded text is drawn in blocks, and the browser lays out only those in view. */
const BLOCK_CHARACTERS = 8_000;
const DRAWING_MS = 8;
const MORE_ITEMS = 100;

export class FoldedText {
  #box = element("div", { className: "text" });
  #toggle = quietButton("Show all", () => this.#turn());
  #controls = element("div", { className: "fold" }, this.#toggle, saveButton("text.txt", () => this.#text));
  root = element("div", { className: "folded" }, this.#box);
  #text = "";
  #drawn = "";
  #isOpen = false;
  #nextFrame = 0;
  #unseen;

  /**
   * @param {string} text
   * @param {RegExp} [unseen]
   */
  constructor(text, unseen = ACTING) {
    this.#unseen = unseen;
    this.set(text);
  }

  /**
   * If the text only grew, what is drawn stays, and so does a selection in it.
   * @param {string} text
   */
  set(text) {
    this.#text = text;
    const start = text.slice(0, foldAt(text));
    const isLong = start.length < text.length;
    const wanted = this.#isOpen ? text : start;
    if (!wanted.startsWith(this.#drawn)) {
      this.#box.replaceChildren();
      this.#drawn = "";
    }
    arrange(this.root, isLong ? [this.#box, this.#controls] : [this.#box]);
    this.#box.classList.toggle("open", this.#isOpen);
    this.#toggle.ariaExpanded = String(this.#isOpen);
    setContent(this.#toggle, this.#isOpen ? "Show less" : `Show all ${count(text.length, "character")}`);
    this.#draw(wanted);
  }

  #turn() {
    this.#isOpen = !this.#isOpen;
    this.set(this.#text);
  }

  /** @param {string} wanted */
  #draw(wanted) {
    cancelAnimationFrame(this.#nextFrame);
    const deadline = performance.now() + DRAWING_MS;
    while (this.#drawn.length < wanted.length) {
      const from = this.#drawn.length;
      const piece = wanted.slice(from, blockEnd(wanted, from));
      this.#blockWithRoom().append(revealed(piece, this.#unseen));
      this.#drawn = wanted.slice(0, from + piece.length);
      if (performance.now() < deadline) continue;
      this.#nextFrame = requestAnimationFrame(() => this.#draw(wanted));
      return;
    }
  }

  /** A block ends with a line, unless the line itself is too long for one. */
  #blockWithRoom() {
    const last = this.#box.lastElementChild;
    const limit = this.#drawn.endsWith("\n") ? BLOCK_CHARACTERS / 2 : BLOCK_CHARACTERS;
    return last && last.textContent.length < limit ? last : this.#box.appendChild(element("div"));
  }
}

/** @param {string} text */
function foldAt(text) {
  const lines = text.slice(0, betweenCharacters(text, FOLD_CHARACTERS)).split("\n", FOLD_LINES);
  const end = lines.join("\n").length;
  return end === text.length - 1 ? text.length : end;
}

/** @type {(text: string, from: number) => number} */
function blockEnd(text, from) {
  const limit = from + BLOCK_CHARACTERS;
  if (limit >= text.length) return text.length;
  const wholeLines = text.slice(from, limit).lastIndexOf("\n") + 1;
  return wholeLines ? from + wholeLines : betweenCharacters(text, limit);
}

/**
 * The index, or the next if it would split a surrogate pair.
 * @type {(text: string, index: number) => number}
 */
const betweenCharacters = (text, index) => ((text.codePointAt(index - 1) ?? 0) > 0xffff ? index + 1 : index);

/** @template Item */
export class FoldedList {
  #more = Object.assign(quietButton("Show more", () => this.#extend()), { ariaExpanded: "false" });
  #gap = element("li", { className: "gap" }, this.#more);
  root = element("ol", { className: "list" });
  /** @type {Item[]} */
  #items = [];
  /** @type {Map<Item, HTMLElement>} */
  #drawn = new Map();
  #limit;
  #draw;
  #tail;

  /**
   * @param {number} limit How many items it shows at first.
   * @param {(item: Item) => Node} draw Called once for an item, when it comes to be shown.
   * @param {number} [tail] How many of the last items it shows too.
   */
  constructor(limit, draw, tail = 0) {
    this.#limit = limit;
    this.#draw = draw;
    this.#tail = tail;
  }

  /** @param {Item[]} items */
  set(items) {
    this.#items = items;
    const left = Math.max(items.length - this.#limit - this.#tail, 0);
    const shown = items.toSpliced(this.#limit, left);
    this.#drawn = new Map(shown.map((item) => [item, this.#drawn.get(item) ?? element("li", {}, this.#draw(item))]));
    setContent(this.#more, left > MORE_ITEMS ? `Show ${MORE_ITEMS} of ${number(left)} more` : `Show ${left} more`);
    const views = [...this.#drawn.values()];
    arrange(this.root, left ? views.toSpliced(this.#limit, 0, this.#gap) : views);
  }

  #extend() {
    this.#limit += MORE_ITEMS;
    this.set(this.#items);
  }
}
