// Makes elements. A string always becomes text, and never markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[] | (Leaf | Leaf[])[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Attributes */

/**
 * An attribute that is a function listens for the event after its `on`.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Attributes} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, String(value));
  }
  fill(element, ...children);
  return element;
}

/**
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  const present = children.flat(2).filter((child) => child !== false && child != null && child !== "");
  element.replaceChildren(...present.map((child) => (child instanceof Node ? child : String(child))));
}

/** @type {WeakMap<Element, string>} */
const shown = new WeakMap();

/**
 * Fills `element` only if `state` has changed, so that a page which polls keeps the user's focus and selection.
 * @param {Element} element
 * @param {unknown} state
 * @param {() => Child} render
 */
export function update(element, state, render) {
  const text = JSON.stringify(state);
  if (shown.get(element) === text) return;
  shown.set(element, text);
  keepingFocus(element, () => fill(element, render()));
}

/**
 * Puts `children` in `element`, and moves none if they are there already.
 * @param {Element} element
 * @param {Element[]} children
 */
export function arrange(element, children) {
  const isSame =
    children.length === element.children.length && children.every((own, at) => own === element.children[at]);
  if (!isSame) keepingFocus(element, () => element.replaceChildren(...children));
}

/**
 * @param {Element} element
 * @param {() => void} change
 */
function keepingFocus(element, change) {
  const focused = element.contains(document.activeElement) ? document.activeElement : null;
  change();
  if (!(focused instanceof HTMLElement)) return;
  const label = (/** @type {Element} */ own) => own.getAttribute("aria-label") ?? own.textContent;
  const controls = [...element.querySelectorAll("a, button, input, select, summary")];
  const heir = focused.isConnected ? focused : (controls.find((own) => label(own) === label(focused)) ?? controls[0]);
  if (heir instanceof HTMLElement) heir.focus({ preventScroll: true });
}

/**
 * The only markup that comes from the server: its charts, whose template escapes all that it is given.
 * @param {Element} element
 * @param {string} html
 */
export function showCharts(element, html) {
  update(element, html, () => Object.assign(h("template"), { innerHTML: html }).content);
}

/** @param {string} selector */
export function find(selector) {
  return /** @type {HTMLElement} */ (document.querySelector(selector));
}
