// What can be done to many images at once: captioning, edits of tags, and the bin.

/** @import { Dataset, DatasetFolder, ImageFile, Machine } from "../types.js" */
import { get, post, remove } from "../api.js";
import { h } from "../dom.js";
import { count, some } from "../words.js";
import { button, deviceField, field, inputWithOffers, select } from "./controls.js";
import { ask, dialog } from "./dialogs.js";
import { thumbnail } from "./image-card.js";
import { toast } from "./notices.js";

/** @param {Dataset} dataset */
export async function askToCaption(dataset) {
  /** @type {Machine} */
  const machine = await get("machine");
  /** @type {[string, string][]} */
  const captioners = [
    [machine.captioner, "Sentences"],
    ["fancyfeast/llama-joycaption-beta-one-hf-llava", "JoyCaption: sentences"],
    ["HuggingFaceTB/SmolVLM-256M-Instruct", "Small enough for a CPU"],
    ["SmilingWolf/wd-vit-tagger-v3", "Booru tags, for anime models"],
  ];
  const model = inputWithOffers("captioner", captioners, { placeholder: machine.captioner });
  const prompt = inputWithOffers(
    "request",
    [
      ["subject", "For a subject"],
      ["style", "For a style"],
      ["booru", "As tags"],
    ],
    { placeholder: "subject" },
  );
  const trigger = h("input", { name: "trigger_word", spellcheck: "false" });
  const existing = select(
    [
      ["keep", "Keep them"],
      ["overwrite", "Replace them"],
      ["append", "Add to them"],
    ],
    { name: "existing" },
  );
  const device = deviceField(machine.devices);
  const fields = [
    field("Captioner", model.element, "A Hub id or a folder. It is downloaded the first time."),
    field("Request", prompt.element, "subject, style, booru, or your own words. A tagger takes none."),
    field("Trigger word", trigger, "If you give one, it leads each caption that is written."),
    field("Captions that are there", existing, "“Undo caption change” brings them back."),
    device.element,
  ];
  return ask(`Write captions for the whole dataset, ${some(dataset.images.length, "image")}`, fields, "Start", () =>
    post(`datasets/${dataset.id}/captioning`, {
      model: model.input.value.trim() || machine.captioner,
      prompt: prompt.input.value.trim() || null,
      trigger_word: trigger.value.trim() || null,
      existing: existing.value,
      device: device.chosen(),
    }),
  );
}

/**
 * @param {Dataset} dataset
 * @param {string[]} names
 * @param {() => Promise<unknown>} reload
 */
export function askToEditTags(dataset, names, reload) {
  /** @type {[string, string][]} */
  const offers = dataset.tags.map(([tag, images]) => [tag, some(images, "image")]);
  const add = h("input", { id: "add-tags" });
  const first = h("input", { type: "checkbox" });
  const removed = inputWithOffers("remove-tags", offers);
  const replaced = inputWithOffers("replace-tag", offers);
  const replacement = h("input", { id: "new-tag" });
  const fields = [
    h("p", { class: "quiet" }, "A tag is the text between two commas. Give several with commas between them."),
    field("Add", add),
    h("label", {}, first, " Put them first"),
    field("Remove", removed.element),
    h("div", { class: "fields" }, field("Replace", replaced.element), field("with", replacement)),
  ];
  return ask(`Edit the tags of ${some(names.length, "image")}`, fields, "Apply", async () => {
    const { changed } = await post(`datasets/${dataset.id}/tags`, {
      names: names.length < dataset.images.length ? names : null,
      add: add.value,
      first: first.checked,
      remove: removed.input.value,
      replace: replaced.input.value,
      with: replacement.value,
    });
    if (changed) toast("good", `Changed ${some(changed, "caption")}.`);
    else toast("warning", "No caption changed. Only a whole tag matches, in its own case.");
    await reload();
  });
}

/**
 * @param {Dataset} dataset
 * @param {() => Promise<unknown>} reload
 */
export async function undoLastEdit(dataset, reload) {
  /** @type {{restored: number, changed_since: string[]}} */
  const { restored, changed_since } = await post(`datasets/${dataset.id}/undo`);
  toast("good", `Restored ${some(restored, "caption")}.`);
  if (changed_since.length) toast("warning", `These were changed since, and stay: ${changed_since.join(", ")}.`);
  await reload();
}

/**
 * @param {Dataset} dataset
 * @param {string[]} names
 * @param {() => Promise<unknown>} reload
 */
export async function moveToBin(dataset, names, reload) {
  const { deletion } = await post(`datasets/${dataset.id}/bin`, { names });
  const restore = button("Put back", () => post(`datasets/${dataset.id}/restore`, { deletion }).then(reload));
  toast("good", `Moved ${some(names.length, "image")} to the bin. `, restore);
  await reload();
}

/**
 * @param {Dataset} dataset
 * @param {() => Promise<unknown>} reload
 */
export async function showBin(dataset, reload) {
  /** @type {{deletion: number, count: number, covers: ImageFile[]}[]} */
  const deletions = await get(`datasets/${dataset.id}/bin`);
  const rows = deletions.map(({ deletion, count: files, covers }) => {
    const restore = async () => {
      await post(`datasets/${dataset.id}/restore`, { deletion });
      shown.close();
      await reload();
    };
    const pictures = h(
      "div",
      { class: "covers grow" },
      covers.map((file) => thumbnail(dataset.id, file, 128)),
    );
    return h("li", {}, pictures, h("small", {}, count(files)), button("Put back", restore));
  });
  const text = rows.length ? "To free the space, delete the folder .lorakiln-bin in the dataset." : "The bin is empty.";
  const shown = dialog("Bin", h("ul", { class: "list" }, rows), h("p", { class: "quiet" }, text));
}

/** @param {DatasetFolder} dataset */
export function askToRemove(dataset) {
  const text = dataset.is_in_workspace
    ? "Its folder moves to the workspace's folder “bin”."
    : "Its folder stays as it is.";
  return ask(`Remove ${dataset.name}?`, h("p", {}, text), "Remove", async () => {
    await remove(`datasets/${dataset.id}`);
    location.hash = "#/datasets";
  });
}
