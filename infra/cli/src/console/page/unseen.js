// Characters that hide or reorder text are spelled out, so that they are seen and do not act.

/** Controls, changes of direction and what has no width: as in the terminal, and line separators. */
export const ACTING =
  /((?![\n\t]|\r\n)[\p{Cc}\p{Bidi_Control}\u200b\u2028\u2029\u2060\ufeff\u{e0000}-\u{e007f}])/u;

/**
 * For a request that someone approves: also all that shows as nothing or passes for a space.
 * The joiner that Persian spells with is left alone between its letters.
 */
export const DECEIVING =
  /((?![ \n\t]|(?<=\p{sc=Arabic})\u200c\p{sc=Arabic})[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}\u2800])/u;

/**
 * The text as nodes, with a mark for each unseen character.
 * @param {string} text
 * @param {RegExp} [unseen]
 */
export function revealed(text, unseen = ACTING) {
  const nodes = new DocumentFragment();
  text.split(unseen).forEach((piece, index) => {
    if (piece) nodes.append(index % 2 ? mark(piece) : piece);
  });
  return nodes;
}

/** @param {string} character */
function mark(character) {
  const code = character.codePointAt(0)?.toString(16).toUpperCase().padStart(4, "0");
  return Object.assign(document.createElement("mark"), { textContent: `U+${code}` });
}

/**
 * For a place that cannot hold marks, such as a saved file's name.
 * @param {string} text
 */
export const withoutUnseen = (text) => text.replace(new RegExp(DECEIVING, "gu"), "_");
