// The datasets, and the ways to add one.

/** @import { Named } from "../parts/upload.js" */
/** @import { DatasetSummary, Visit } from "../types.js" */
import { get, post } from "../api.js";
import { h } from "../dom.js";
import { button, field, heading } from "../parts/controls.js";
import { ask, askForFolder } from "../parts/dialogs.js";
import { thumbnail } from "../parts/image-card.js";
import { empty } from "../parts/notices.js";
import { chooser, onDrop, upload } from "../parts/upload.js";
import { count, some } from "../words.js";

/**
 * A folder or a zip gives its name to the new dataset. Loose images need one.
 * @param {Named[]} files
 */
async function addFrom(files) {
  const tops = [...new Set(files.map(({ name }) => name.split("/")[0] ?? ""))];
  const isNamed = tops.length === 1 && /\/|\.zip$/i.test(files[0]?.name ?? "");
  const name = h("input", { name: "name", required: true, value: isNamed ? tops[0]?.replace(/\.zip$/i, "") : null });
  const create = () => post("datasets", { name: name.value });
  const dataset = await (isNamed
    ? create()
    : ask("Name the dataset", field("Name", name, "Its runs get that name too."), "Create", create));
  if (!dataset) return;
  await upload(dataset.id, files).finally(() => location.assign(`#/datasets/${dataset.id}`));
}

async function pointAtFolder() {
  const hint = "Nothing is copied. Captions are edited where they are.";
  const dataset = await askForFolder("Use a folder of this machine", hint, (path) => post("datasets", { path }));
  if (dataset) location.hash = `#/datasets/${dataset.id}`;
}

/** @param {DatasetSummary} dataset */
function card({ id, name, covers = [], count: images = 0, uncaptioned, has_pairs, problem }) {
  const facts = [some(images, has_pairs ? "pair" : "image"), uncaptioned && `${count(uncaptioned)} without a caption`];
  const pictures = h(
    "div",
    { class: "covers" },
    covers.map((file) => thumbnail(id, file, 256)),
  );
  const text = h("small", {}, problem ?? facts.filter(Boolean).join(" · "));
  return h("li", {}, h("a", { class: "card", href: `#/datasets/${id}` }, pictures, h("h2", {}, name), text));
}

/** @param {Visit} visit */
export async function datasetsPage({ signal }) {
  /** @type {DatasetSummary[]} */
  const datasets = await get("datasets");
  onDrop(signal, addFrom);
  const ways = [
    ...chooser("Upload images or a zip", "files", addFrom),
    ...chooser("Upload a folder", "folder", addFrom),
    button("Use a folder of this machine", pointAtFolder),
  ];
  const zone = empty(
    "Drop images, a folder or a zip here",
    h("p", {}, "A caption is a .txt file with its image's name. Those that are missing can be written for you."),
    h("div", { class: "actions" }, ways),
  );
  return [heading("Datasets"), zone, h("ul", { id: "datasets" }, datasets.map(card))];
}
