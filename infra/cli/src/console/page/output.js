// A task's output: chunks that add up to artifacts, by the rules of `domain::output`.

/** @import { Part, TaskEvent } from "./api.js" */

import { element, setContent } from "./dom.js";
import { FoldedList, FoldedText } from "./fold.js";
import { name } from "./format.js";
import { PARTS_SHOWN, isBareText, partView } from "./parts.js";

const ARTIFACTS_SHOWN = 10;

export class Output {
  /** @type {Map<string, Artifact>} */
  #artifacts = new Map();
  #list = new FoldedList(ARTIFACTS_SHOWN, (/** @type {Artifact} */ artifact) => artifact.draw());
  root = this.#list.root;

  get isEmpty() {
    return this.#artifacts.size === 0;
  }

  /** @param {TaskEvent[]} chunks */
  add(chunks) {
    /** @type {Set<Artifact>} */
    const changed = new Set();
    for (const chunk of chunks) {
      const id = chunk.artifactId ?? "";
      const artifact = this.#artifacts.get(id) ?? new Artifact(id);
      this.#artifacts.set(id, artifact);
      artifact.add(chunk);
      changed.add(artifact);
    }
    for (const artifact of changed) artifact.redraw();
    this.#list.set([...this.#artifacts.values()]);
  }
}

class Artifact {
  /** @type {Part[]} */
  #parts = [];
  /** @type {string | undefined} */
  #name;
  /** @type {Map<Part, FoldedText>} The bare texts on show. They grow in place. */
  #texts = new Map();
  /** @type {{ heading: HTMLElement, list: FoldedList<Part> } | undefined} */
  #view;
  #id;

  /** @param {string} id */
  constructor(id) {
    this.#id = id;
  }

  /** @param {TaskEvent} chunk */
  add({ append, artifactName, parts = [] }) {
    this.#name = artifactName ?? (append ? this.#name : undefined);
    if (append) this.#extend(parts);
    else this.#replace(parts);
  }

  /** @param {Part[]} more */
  #extend(more) {
    const end = this.#parts.at(-1);
    const joint = more.length && isBareText(more[0]) ? more[0].text : undefined;
    const joins = end && isBareText(end) && joint !== undefined;
    if (joins) end.text += joint;
    // An empty piece only marks the end.
    const isUsed = joins || (end && joint === "");
    this.#parts.push(...more.slice(isUsed ? 1 : 0));
  }

  /**
   * A final answer mostly repeats what was streamed, so the first text keeps its view.
   * @param {Part[]} parts
   */
  #replace(parts) {
    const [[old], [first, ...rest]] = [this.#parts, parts];
    const isKept = old && first && isBareText(old) && isBareText(first);
    this.#parts = isKept ? [Object.assign(old, first), ...rest] : [...parts];
    for (const part of this.#texts.keys()) if (part !== this.#parts[0]) this.#texts.delete(part);
  }

  draw() {
    const list = new FoldedList(PARTS_SHOWN, (/** @type {Part} */ part) => this.#drawPart(part));
    this.#view = { heading: element("h4"), list };
    this.redraw();
    return element("section", { className: "artifact" }, this.#view.heading, list.root);
  }

  redraw() {
    if (!this.#view) return;
    setContent(this.#view.heading, name(this.#name ?? this.#id));
    for (const [{ text = "" }, view] of this.#texts) view.set(text);
    this.#view.list.set(this.#parts);
  }

  /** @param {Part} part */
  #drawPart(part) {
    if (!isBareText(part)) return partView(part);
    const view = new FoldedText(part.text ?? "");
    this.#texts.set(part, view);
    return view.root;
  }
}
