// One image of the gallery, with its crop, its flaws, and its caption to edit in place.

/** @import { CheckedImage, DatasetImage, ImageFile } from "../types.js" */
import { address, debounced, problemsOf, put } from "../api.js";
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
      toast("bad", problemsOf(error)[0]?.message, " ", button("Try again", saveAgain));
    }
  });
  const saveAgain = () => {
    save();
    return save.now();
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
    /** @type {[ImageFile | undefined, string][]} */
    const kinds = [
      [image.control, "control"],
      [image, ""],
      [image.mask, "mask"],
    ];
    const files = kinds.flatMap(([file, role]) => (file ? [{ file, role }] : []));
    const large = files.map(({ file }) => ({ source: source(dataset, file, 2048), label: file.name }));
    return files.map(({ file, role }, at) => {
      const content = [thumbnail(dataset, file, 448), role ? h("small", {}, role) : crop];
      return button(content, () => viewImages(large, at), { class: "picture" });
    });
  };
  /**
   * @param {DatasetImage} now
   * @param {CheckedImage | undefined} checked
   * @param {boolean} isChosen
   */
  const show = (now, checked, isChosen) => {
    image = now;
    box.checked = isChosen;
    if (!isUnsaved) {
      stored = image.caption;
      if (caption.value !== stored) caption.value = stored;
    }
    caption.placeholder = image.stand_in ? `“${image.stand_in}”, from its folder's name` : "No caption";
    caption.disabled = Boolean(image.problem);
    bucket.textContent = checked ? `${checked.width}×${checked.height}` : "";
    update(pictures, [image.version, image.mask, image.control], renderPictures);
    update(crop, checked?.crop ?? null, () => checked && cropOutline(checked.crop));
    const labels = [image.problem, ...(checked?.warnings ?? [])].filter(Boolean);
    update(flaws, labels, () => labels.map((label) => h("span", { class: "state warning" }, label)));
  };
  return { element, show, save: save.now, isUnsaved: () => isUnsaved };
}
