// The models in the user's folders and in the Hub's cache, and downloads.

/** @import { Job, Model, Models, Part, Visit } from "../types.js" */
import { get, poll, post, remove } from "../api.js";
import { arrange, fill, h, update } from "../dom.js";
import { button, field, heading, inputWithOffers } from "../parts/controls.js";
import { askForFolder } from "../parts/dialogs.js";
import { jobLine, viewsById } from "../parts/jobs.js";
import { empty, failureNotices } from "../parts/notices.js";
import { bytes, fileName, some } from "../words.js";

/** @type {[string, string][]} */
export const WELL_KNOWN = [
  ["stabilityai/stable-diffusion-xl-base-1.0", "SDXL"],
  ["Tongyi-MAI/Z-Image-Turbo", "Z-Image Turbo"],
  ["black-forest-labs/FLUX.1-dev", "Flux.1 dev, which needs HF_TOKEN"],
  ["krea/Krea-2-Raw", "Krea 2 Raw"],
  ["Qwen/Qwen-Image-2.1", "Qwen-Image 2.1"],
  ["Qwen/Qwen-Image", "Qwen-Image"],
  ["Qwen/Qwen-Image-Edit-2511", "Qwen-Image-Edit 2511"],
  ["black-forest-labs/flux-3-image-klein-base", "Flux.3 Klein"],
  ["circlestone-labs/Anima-Base-v1.0-Diffusers", "Anima"],
  ["lodestones/Chroma1-HD", "Chroma"],
  ["baidu/ERNIE-Image", "ERNIE-Image"],
  ["ideogram-ai/ideogram-4-nf4-diffusers", "Ideogram 4, which needs HF_TOKEN"],
  ["stabilityai/stable-diffusion-3.5-medium", "SD 3.5 Medium, which needs HF_TOKEN"],
  ["stable-diffusion-v1-5/stable-diffusion-v1-5", "SD 1.5"],
];

export function askForModelFolder() {
  const hint = "ComfyUI's or Forge's folder, or any that holds models. The folders inside it are searched too.";
  return askForFolder("Add a folder of models", hint, (path) => post("folders", { path }));
}

/** @param {Visit} visit */
export async function modelsPage({ signal }) {
  const list = h("div", { id: "models", class: "stack" });
  const folders = h("ul", { id: "folders", class: "list" });
  const downloads = h("div", { id: "downloads", class: "stack" });

  /** @param {string} id */
  const download = (id) => post("downloads", { id }).then(followDownloads);
  /** @param {Part} part */
  const partLine = ({ what, found, hub_id }) => {
    if (found) return h("small", {}, `${what}: ${fileName(found)}`);
    const fetch =
      hub_id && button("Download", () => download(hub_id), { class: "plain", "aria-label": `Download the ${what}` });
    return h("span", {}, h("span", { class: "state warning" }, `${what} is missing`), fetch);
  };
  /** @param {Model} model */
  const row = ({ name, model, family, bytes: size, parts }) => {
    const title = h("p", { class: "name" }, h("b", {}, name), h("span", { class: "state" }, family));
    const place = h("small", {}, size != null && `${bytes(size)} · `, model === name ? "in the Hub's cache" : model);
    const train = h("a", { class: "button", href: `#/new?${new URLSearchParams({ model })}` }, "Train on this");
    return h(
      "li",
      {},
      h("div", { class: "grow" }, title, place, h("div", { class: "flaws" }, parts.map(partLine))),
      train,
    );
  };
  const reload = async () => {
    /** @type {Models} */
    const found = await get("models");
    const summary = h("summary", {}, `${some(found.others.length, "other file")}: parts, adapters and unknown models`);
    const hint = h(
      "p",
      {},
      "Add the folder of ComfyUI, or any that holds .safetensors or .gguf files, or download one.",
    );
    update(list, found, () => [
      found.models.length
        ? h("ul", { class: "card list" }, found.models.map(row))
        : empty("No model was found yet", hint),
      found.others.length > 0 &&
        h(
          "details",
          {},
          summary,
          found.others.map((why) => h("p", { class: "quiet" }, why)),
        ),
    ]);
    const forget = (/** @type {number} */ id) => button("Forget", () => remove(`folders/${id}`).then(reload));
    update(folders, found.folders, () =>
      found.folders.map(({ id, path }) => h("li", {}, h("span", { class: "grow" }, path), forget(id))),
    );
  };

  const lineOf = viewsById((/** @type {Job} */ _) => jobLine());
  let finished = -1;
  const followDownloads = async () => {
    /** @type {Job[]} */
    const jobs = await get("jobs", { kinds: "download" });
    arrange(downloads, jobs.map(lineOf));
    const before = finished;
    finished = jobs.filter((job) => job.state === "finished").length;
    if (finished !== before) await reload();
  };
  await poll(signal, followDownloads);

  const id = inputWithOffers("hub-id", WELL_KNOWN, { required: true, placeholder: "owner/name" });
  const problems = h("div", { class: "stack" });
  const hint =
    "owner/name, owner/name/FILE, or the address of its page. For a gated model, start lorakiln with HF_TOKEN set.";
  const form = h(
    "form",
    { class: "stack" },
    field("Hub id", id.element, hint),
    h("div", { class: "actions" }, h("button", {}, "Download")),
    problems,
  );
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    fill(problems);
    download(id.input.value).catch((error) => fill(problems, failureNotices(error)));
  });
  const addFolder = button("Add a folder", () => askForModelFolder().then(reload));
  const about = h(
    "p",
    { class: "quiet" },
    "Models are read where they are. The Hub's cache and the workspace's folder “models” are always searched.",
  );
  const sources = h(
    "div",
    { class: "large" },
    h(
      "section",
      { class: "card stack" },
      h("h2", {}, "Your folders"),
      about,
      folders,
      h("div", { class: "actions" }, addFolder),
    ),
    h("section", { class: "card stack" }, h("h2", {}, "Download from the Hub"), form, downloads),
  );
  return [heading("Models"), list, sources];
}
