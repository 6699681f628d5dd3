// A chart of stacked bars. Its x is in percent, so that it fits any width and its text keeps its size.

/**
 * @typedef {object} Bar
 * @property {string} label
 * @property {string} title What it shows, in words.
 * @property {{ tone: string, amount: number }[]} pieces From the bottom up.
 * @property {boolean} [hasUnknown] There is more, of unknown size.
 */

const HEIGHT = 250;
const TOP = 34;
const BOTTOM = HEIGHT - 24;
const UNKNOWN_HEIGHT = 14;
/** Room for the amounts, in percent. */
const LEFT = 11;

/**
 * @param {string} description
 * @param {Bar[]} bars
 * @param {(amount: number) => string} format
 */
export function barChart(description, bars, format) {
  const most = Math.max(...bars.map(({ pieces }) => pieces.reduce((sum, { amount }) => sum + amount, 0)));
  const step = roundStep(most / 4);
  const steps = Math.max(Math.ceil(most / step), 1);
  /** @param {number} amount */
  const heightOf = (amount) => (amount / (steps * step)) * (BOTTOM - TOP);
  const width = (100 - LEFT) / bars.length;

  const chart = svg("svg", { class: "chart", role: "img", "aria-label": description, width: "100%", height: HEIGHT });
  for (let line = 0; line <= steps; line += 1) {
    const y = BOTTOM - heightOf(line * step);
    chart.append(svg("line", { x1: 0, x2: "100%", y1: y, y2: y }));
    if (line) chart.append(svg("text", { x: 0, y: y - 4 }, format(line * step)));
  }
  chart.append(...bars.map((bar, index) => barView(bar, LEFT + index * width, width, heightOf)));
  chart.append(...labels(bars, width));
  return chart;
}

/** @type {(bar: Bar, left: number, width: number, heightOf: (amount: number) => number) => SVGElement} */
function barView({ title, pieces, hasUnknown }, left, width, heightOf) {
  const thickness = Math.min(width * 0.76, 8);
  const across = { x: `${left + (width - thickness) / 2}%`, width: `${thickness}%` };
  const column = { class: "column", x: `${left}%`, width: `${width}%`, y: 0, height: BOTTOM };
  const view = svg("g", {}, svg("title", {}, title), svg("rect", column));
  let y = BOTTOM;
  for (const { tone, amount } of pieces.filter(({ amount }) => amount > 0)) {
    y -= heightOf(amount);
    view.append(svg("rect", { ...across, y, height: heightOf(amount), "data-tone": tone }));
  }
  const cap = { ...across, y: y - UNKNOWN_HEIGHT, height: UNKNOWN_HEIGHT, class: "unknown" };
  if (hasUnknown) view.append(svg("rect", cap));
  return view;
}

/**
 * Four at most, which is what fits on a phone, and always the last.
 * @type {(bars: Bar[], width: number) => SVGElement[]}
 */
function labels(bars, width) {
  const every = Math.ceil(bars.length / 4);
  return bars.flatMap(({ label }, index) => {
    if ((bars.length - 1 - index) % every) return [];
    const middle = LEFT + (index + 0.5) * width;
    const place = middle > 92 ? { x: "100%", "text-anchor": "end" } : { x: `${middle}%`, "text-anchor": "middle" };
    return svg("text", { ...place, y: HEIGHT - 6 }, label);
  });
}

/**
 * The next of 1, 2, 5, 10, 20 and so on.
 * @param {number} least
 */
function roundStep(least) {
  if (least <= 1) return 1;
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
}

/** @type {(tag: string, attributes: Record<string, string | number>, ...children: (Node | string)[]) => SVGElement} */
function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children);
  return made;
}
