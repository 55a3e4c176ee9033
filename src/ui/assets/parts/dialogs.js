// Dialogs. The browser keeps the focus inside one, and closes it at Escape.

/** @import { Child } from "../dom.js" */
import { get } from "../api.js";
import { fill, h } from "../dom.js";
import { button, field } from "./controls.js";
import { failureNotices } from "./notices.js";

/**
 * @param {string} title
 * @param {Child[]} content
 */
export function dialog(title, ...content) {
  const close = button("✕", () => own.close(), { class: "plain close", "aria-label": "Close" });
  const own = h("dialog", { "aria-label": title }, h("h2", {}, title), ...content, close);
  own.addEventListener("close", () => own.remove());
  document.body.append(own);
  own.showModal();
  return own;
}

/**
 * A form that stays open, and says why, until `submit` succeeds. It gives what that gave, or nothing if it was closed.
 * @template T
 * @param {string} title
 * @param {Child} content
 * @param {string} verb
 * @param {() => T | Promise<T>} submit
 * @returns {Promise<T | undefined>}
 */
export function ask(title, content, verb, submit) {
  return new Promise((resolve) => {
    const problems = h("div", { class: "stack" });
    const confirm = h("button", { class: "primary" }, verb);
    const actions = h(
      "div",
      { class: "actions end" },
      confirm,
      button("Cancel", () => own.close()),
    );
    const form = h("form", { class: "stack" }, content, problems, actions);
    const own = dialog(title, form);
    own.addEventListener("close", () => resolve(undefined));
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      if (confirm.ariaBusy) return;
      confirm.ariaBusy = "true";
      try {
        resolve(await submit());
        own.close();
      } catch (error) {
        fill(problems, failureNotices(error));
      }
      confirm.ariaBusy = null;
    });
  });
}

/**
 * Lets the user walk through the folders of the machine that runs lorakiln, or paste a path.
 * @template T
 * @param {string} title
 * @param {string} hint
 * @param {(path: string) => Promise<T>} submit
 */
export function askForFolder(title, hint, submit) {
  const path = h("input", { name: "path", required: true, spellcheck: "false", autocomplete: "off" });
  const inside = h("div", { class: "folders" });
  /** @param {string} wanted */
  const enter = async (wanted) => {
    const typed = path.value;
    /** @type {{path: string, parent: string | null, folders: {name: string, path: string}[]}} */
    const folder = await get("folders", { path: wanted });
    const hadFocus = inside.contains(document.activeElement);
    if (path.value === typed && wanted !== typed) path.value = folder.path;
    const { parent } = folder;
    fill(
      inside,
      parent != null && button("↑ Up", () => enter(parent), { class: "plain" }),
      folder.folders.map((inner) => button(`${inner.name}/`, () => enter(inner.path), { class: "plain" })),
    );
    if (hadFocus) inside.querySelector("button")?.focus();
  };
  // What is half typed is no folder yet.
  path.addEventListener("input", () => enter(path.value).catch(() => {}));
  enter("~").catch(() => {});
  return ask(title, [field("Folder", path, hint), inside], "Use this folder", () => submit(path.value));
}

/**
 * One of several images at full size. The arrow keys go to the others.
 * @param {{source: string, label: string}[]} images
 * @param {number} first
 */
export function viewImages(images, first) {
  let place = first;
  const figure = h("figure");
  /** @param {number} step */
  const go = (step) => {
    place = (place + step + images.length) % images.length;
    const { source, label } = images[place] ?? { source: "", label: "" };
    const link = h("a", { href: source, target: "_blank" }, "Open the image");
    fill(figure, h("img", { src: source, alt: label }), h("figcaption", {}, label, " · ", link));
  };
  const arrows = [button("← Previous", () => go(-1)), button("Next →", () => go(1))];
  const own = dialog("Image", figure, images.length > 1 && h("div", { class: "actions" }, arrows));
  own.classList.add("viewer");
  own.addEventListener("keydown", ({ key }) => {
    if (key === "ArrowLeft" || key === "ArrowRight") go(key === "ArrowLeft" ? -1 : 1);
  });
  go(0);
}
