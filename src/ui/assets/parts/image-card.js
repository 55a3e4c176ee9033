// One image of the gallery, with its crop, its flaws, and its caption to edit in place.

/** @import { CheckedImage, Dataset, DatasetImage, ImageFile } from "../types.js" */
import { address, debounced, Failure, get, problemsOf, put } from "../api.js";
import { h, update } from "../dom.js";
import { button } from "./controls.js";
import { viewImages } from "./dialogs.js";
import { toast } from "./notices.js";

/**
 * @param {number} dataset
 * @param {ImageFile} file
 * @param {number} side
 */
function source(dataset, { name, version }, side) {
  return address(`datasets/${dataset}/image`, { name, side, version });
}

/**
 * @param {number} dataset
 * @param {ImageFile} file
 * @param {number} side
 */
export function thumbnail(dataset, file, side) {
  return h("img", { src: source(dataset, file, side), alt: file.name, loading: "lazy", draggable: "false" });
}

/** @param {number[]} crop */
function cropOutline([left = 0, top = 0, width = 1, height = 1]) {
  const outline = h("span", { class: "crop" });
  outline.style.inset = [top, 1 - left - width, 1 - top - height, left].map((share) => `${100 * share}%`).join(" ");
  return outline;
}

/**
 * @param {number} dataset
 * @param {DatasetImage} first
 * @param {{choose: (isChosen: boolean) => void, saved: (caption: string) => void}} listeners
 */
export function imageCard(dataset, first, { choose, saved }) {
  let image = first;
  /** What the file holds, as far as this page knows. */
  let stored = image.caption;
  let isUnsaved = false;
  const caption = h("textarea", { rows: 3, "aria-label": `Caption of ${image.name}` });
  const status = h("small", { class: "status" });
  const save = debounced(1500, async () => {
    const text = caption.value;
    try {
      await put(`datasets/${dataset}/caption`, { name: image.name, caption: text, was: stored });
      stored = text;
      isUnsaved = caption.value !== text;
      status.textContent = "Saved";
      saved(text);
    } catch (error) {
      status.textContent = "Not saved";
      const isConflict = error instanceof Failure && error.message.includes("changed elsewhere");
      const ways = isConflict
        ? [button("Keep mine", () => settle(true)), button("Use the file's", () => settle(false))]
        : button("Try again", saveAgain);
      toast("bad", problemsOf(error)[0]?.message, " ", ways);
    }
  });
  const saveAgain = () => {
    save();
    return save.now();
  };
  /** @param {boolean} keepsTyped */
  const settle = async (keepsTyped) => {
    /** @type {Dataset} */
    const { images } = await get(`datasets/${dataset}`);
    stored = images.find(({ name }) => name === image.name)?.caption ?? stored;
    if (!keepsTyped) caption.value = stored;
    await saveAgain();
  };
  caption.addEventListener("input", () => {
    isUnsaved = true;
    status.textContent = "";
    save();
  });
  caption.addEventListener("blur", save.now);

  const box = h("input", { type: "checkbox", "aria-label": `Select ${image.name}` });
  box.addEventListener("change", () => choose(box.checked));
  const crop = h("span");
  const pictures = h("div", { class: "pictures" });
  const flaws = h("div", { class: "flaws" });
  const bucket = h("small");
  const title = h(
    "label",
    { class: "name" },
    box,
    h("span", { class: "grow", title: image.name }, image.name),
    status,
    bucket,
  );
  const element = h("li", { class: "card image", "data-name": image.name }, pictures, title, caption, flaws);

  const renderPictures = () => {
    const files = [
      ...(image.controls ?? []).map((file) => ({ file, role: "control" })),
      { file: image, role: "" },
      ...(image.mask ? [{ file: image.mask, role: "mask" }] : []),
    ];
    const large = files.map(({ file }) => ({ source: source(dataset, file, 2048), label: file.name }));
    return files.map(({ file, role }, at) => {
      const content = [thumbnail(dataset, file, 448), role ? h("small", {}, role) : crop];
      return button(content, () => viewImages(large, at), { class: "picture" });
    });
  };
  /**
   * @param {DatasetImage} now
   * @param {{checked: CheckedImage | undefined, isRefused: boolean, isChosen: boolean}} facts
   */
  const show = (now, { checked, isRefused, isChosen }) => {
    image = now;
    box.checked = isChosen;
    if (!isUnsaved) {
      stored = image.caption;
      if (caption.value !== stored) caption.value = stored;
    }
    caption.placeholder = image.stand_in ? `“${image.stand_in}”, from its folder's name` : "No caption";
    caption.disabled = Boolean(image.problem);
    bucket.textContent = checked ? `${checked.width}×${checked.height}` : "";
    update(pictures, [image.version, image.mask, image.controls], renderPictures);
    update(crop, checked?.crop ?? null, () => checked && cropOutline(checked.crop));
    const labels = [image.problem, isRefused && "would stop a run", ...(checked?.warnings ?? [])].filter(Boolean);
    update(flaws, labels, () => labels.map((label) => h("span", { class: "state warning" }, label)));
  };
  return { element, show, save: save.now, isUnsaved: () => isUnsaved };
}
