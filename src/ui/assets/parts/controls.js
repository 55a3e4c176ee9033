// Buttons and fields.

/** @import { Attributes, Child } from "../dom.js" */
/** @import { Device } from "../types.js" */
import { h } from "../dom.js";
import { bytes } from "../words.js";
import { toast, toastFailure } from "./notices.js";

/**
 * It ignores clicks while its `action` is under way, and shows why that failed.
 * @param {Child} label
 * @param {() => unknown} action
 * @param {Attributes} attributes
 */
export function button(label, action, attributes = {}) {
  const own = h("button", { type: "button", ...attributes }, label);
  own.addEventListener("click", async () => {
    if (own.ariaBusy) return;
    own.ariaBusy = "true";
    try {
      await action();
    } catch (error) {
      toastFailure(error);
    }
    own.ariaBusy = null;
  });
  return own;
}

/**
 * @param {string} label
 * @param {Child} control
 * @param {Child} [hint]
 */
export function field(label, control, hint) {
  return h("label", { class: "field" }, h("span", {}, label), control, hint && h("small", {}, hint));
}

/**
 * @param {[string, string][]} choices Each value with its label.
 * @param {Attributes} attributes
 */
export function select(choices, attributes = {}) {
  return h(
    "select",
    attributes,
    choices.map(([value, label]) => h("option", { value }, label)),
  );
}

/**
 * A field that takes any text, and offers some.
 * @param {string} id
 * @param {[string, string][]} offers Each value with its label.
 * @param {Attributes} attributes
 */
export function inputWithOffers(id, offers, attributes = {}) {
  const input = h("input", { id, list: `${id}-offers`, spellcheck: "false", autocomplete: "off", ...attributes });
  const list = h(
    "datalist",
    { id: `${id}-offers` },
    offers.map(([value, label]) => h("option", { value }, label)),
  );
  return { input, element: h("span", { class: "offers" }, input, list) };
}

/** @param {Device} device */
export function deviceName(device) {
  if (device.backend === "cpu") return "CPU, which is far slower than a GPU";
  return `${device.name}, ${bytes(device.memory_bytes)}, ${device.software ? "in software" : device.backend}`;
}

/**
 * The default GPU, or else any real one, or else the CPU.
 * @param {Device[]} devices
 */
export function usualDevice(devices) {
  return devices.find((device) => device.default) ?? devices.find((device) => !device.software);
}

/** @param {Device | undefined} device */
export function asChoice(device) {
  return { backend: device?.backend ?? "cpu", index: device?.index ?? 0 };
}

/** @param {Device[]} devices */
export function deviceField(devices) {
  const control = select(
    devices.map((device, place) => [String(place), deviceName(device)]),
    { name: "device" },
  );
  const usual = usualDevice(devices);
  if (usual) control.value = String(devices.indexOf(usual));
  return { element: field("Device", control), chosen: () => asChoice(devices[Number(control.value)]) };
}

/**
 * @param {string} label
 * @param {HTMLElement} source
 */
export function copyButton(label, source) {
  return button(label, async () => {
    getSelection()?.selectAllChildren(source);
    // A page from another machine, over plain HTTP, gets no clipboard.
    if (!navigator.clipboard) return toast("warning", "The text is selected. Press Ctrl-C to copy it.");
    await navigator.clipboard.writeText(source.textContent ?? "");
    toast("good", "Copied.");
  });
}

/**
 * @param {Child} title
 * @param {Child[]} actions
 */
export function heading(title, ...actions) {
  return h("div", { class: "heading" }, h("h1", {}, title), h("div", { class: "actions" }, ...actions));
}
