// Messages: in the page, or for a moment over it.

/** @import { Child } from "../dom.js" */
import { problemsOf } from "../api.js";
import { find, h } from "../dom.js";

/**
 * @param {"" | "good" | "warning" | "bad"} tone
 * @param {Child[]} content
 */
export function notice(tone, ...content) {
  return h("div", { class: `notice ${tone}`, role: tone === "bad" ? "alert" : null }, ...content);
}

/**
 * @param {string} summary
 * @param {string[]} warnings
 */
export function warningList(summary, warnings) {
  const texts = warnings.map((text) => h("p", {}, text));
  return h("details", { class: "notice warning" }, h("summary", {}, summary), texts);
}

/** @param {unknown} error */
export function failureNotices(error) {
  return problemsOf(error).map((problem) => notice("bad", problem.message));
}

/**
 * One that is bad stays until it is closed.
 * @param {"good" | "warning" | "bad"} tone
 * @param {Child[]} content
 */
export function toast(tone, ...content) {
  const close = h("button", { type: "button", class: "plain", "aria-label": "Close" }, "✕");
  const shown = h("div", { class: `toast ${tone}` }, h("span", {}, ...content), close);
  shown.addEventListener("click", (event) => event.target instanceof HTMLButtonElement && shown.remove());
  const toasts = find("#toasts");
  [...toasts.children].find((earlier) => earlier.textContent === shown.textContent)?.remove();
  toasts.append(shown);
  if (tone !== "bad") setTimeout(() => shown.remove(), 8000);
}

/** @param {unknown} error */
export function toastFailure(error) {
  for (const problem of problemsOf(error).slice(0, 3)) toast("bad", problem.message);
}

/**
 * What a page shows while it has nothing else to.
 * @param {string} title
 * @param {Child[]} content
 */
export function empty(title, ...content) {
  return h("div", { class: "empty" }, h("h2", {}, title), ...content);
}
