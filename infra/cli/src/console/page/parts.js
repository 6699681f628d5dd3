// The parts of a message or an artifact: text, data and files, each shown as what it is.

/** @import { Part } from "./api.js" */

import { element, saveButton } from "./dom.js";
import { FoldedList, FoldedText } from "./fold.js";
import { name, size } from "./format.js";
import { ACTING, withoutUnseen } from "./unseen.js";

export const PARTS_SHOWN = 10;

/** @param {Part} part */
export const isBareText = ({ text, filename, mediaType, metadata }) =>
  text != null && filename == null && mediaType == null && metadata == null;

/**
 * @param {Part[]} parts
 * @param {RegExp} [unseen]
 */
export function partList(parts, unseen) {
  const list = new FoldedList(PARTS_SHOWN, (/** @type {Part} */ part) => partView(part, unseen));
  list.set(parts);
  return list.root;
}

/**
 * @param {Part} part
 * @param {RegExp} [unseen]
 */
export function partView(part, unseen = ACTING) {
  /** @param {string} text */
  const folded = (text) => new FoldedText(text, unseen).root;
  if (part.text != null) {
    return part.filename || part.mediaType ? labelled("Text", part, folded(part.text)) : folded(part.text);
  }
  // Fetching it would tell its owner who looks, and a link could lead anywhere.
  if (part.url != null) return labelled("File by URL", part, folded(part.url));
  if (part.raw == null) return labelled("Data", part, folded(JSON.stringify(part.data ?? null, null, 2)));

  const bytes = Uint8Array.fromBase64(part.raw);
  const text = asText(bytes);
  const save = saveButton(withoutUnseen(part.filename || "file"), () => bytes);
  return labelled("File", part, text ? folded(text) : null, element("span", {}, size(bytes.length)), save);
}

/**
 * @param {string} kind
 * @param {Part} part
 * @param {Node | null} content
 * @param {Node[]} more The rest of the caption.
 */
function labelled(kind, { filename, mediaType }, content, ...more) {
  const caption = element(
    "figcaption",
    {},
    element("span", { className: "kind" }, kind),
    filename && element("strong", {}, name(filename)),
    mediaType && name(mediaType),
    ...more,
  );
  const figure = element("figure", { className: "part" }, caption, content);
  figure.dataset.kind = kind;
  return figure;
}

/** @param {Uint8Array} bytes */
function asText(bytes) {
  try {
    return bytes.includes(0) ? undefined : new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    return undefined;
  }
}
