// A run's checkpoints, and the ways to take one along.

/** @import { Checkpoint, Job, Models } from "../types.js" */
import { address, get, post } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, number } from "../words.js";
import { button, field, select } from "./controls.js";
import { ask, askForFolder } from "./dialogs.js";
import { isActive } from "./jobs.js";
import { notice, toast } from "./notices.js";

/** @returns {Promise<string[]>} */
async function loraFolders() {
  /** @type {Models} */
  const models = await get("models");
  return models.lora_folders;
}

async function chooseLoraFolder() {
  let folders = await loraFolders();
  if (!folders.length) {
    const hint =
      "The one that holds its models folder, or its loras folder itself. Its models are then offered here too.";
    if (!(await askForFolder("Where is ComfyUI?", hint, (path) => post("folders", { path })))) return;
    folders = await loraFolders();
    if (!folders.length) toast("bad", "That folder has no models/loras in it. Choose ComfyUI's own folder.");
  }
  if (folders.length < 2) return folders[0];
  const choice = select(folders.map((folder) => [folder, folder]));
  return ask("Copy to which folder?", field("Folder", choice), "Copy", () => choice.value);
}

/**
 * @param {Job} run
 * @param {Checkpoint} checkpoint
 */
function actions(run, { name, is_folder, has_embeddings }) {
  const copy = async () => {
    const folder = await chooseLoraFolder();
    if (folder) toast("good", `Copied to ${(await post(`runs/${run.id}/copy`, { name, folder })).path}`);
  };
  /** @type {(label: string, embeddings: string) => HTMLElement} */
  const download = (label, embeddings) =>
    h(
      "a",
      { class: "button", download: true, href: address(`runs/${run.id}/checkpoint`, { name, embeddings }) },
      label,
    );
  return h(
    "div",
    { class: "actions" },
    h("a", { class: "button", href: `#/runs/${run.id}/try?${new URLSearchParams({ checkpoint: name })}` }, "Try"),
    download("Download", "false"),
    has_embeddings && download("Download its tokens", "true"),
    !is_folder && button("Copy to ComfyUI", copy),
  );
}

/**
 * Names the checkpoint to take: the one with the lowest validation loss, or else the last.
 * @param {Job} run
 * @param {Checkpoint[]} checkpoints
 */
export function recommendation(run, checkpoints) {
  const best = checkpoints.find((checkpoint) => checkpoint.is_best);
  const chosen = best ?? (run.state === "finished" ? checkpoints.at(-1) : undefined);
  if (!chosen) return null;
  const why =
    best && run.best
      ? `, from step ${count(run.best.step)}. Its validation loss of ${number(run.best.loss)} is the lowest${isActive(run) ? " so far" : ""}.`
      : ". With no validation images, only the samples can tell whether an earlier one is better.";
  const text = h("p", { class: "grow" }, h("b", {}, `${best ? "Best" : "Last"} checkpoint: ${chosen.name}`), why);
  return notice("good", h("div", { id: "best", class: "job" }, text, actions(run, chosen)));
}

/**
 * @param {Job} run
 * @param {Checkpoint[]} checkpoints
 */
export function checkpointList(run, checkpoints) {
  const row = (/** @type {Checkpoint} */ checkpoint) => {
    const { name, step, is_best } = checkpoint;
    const facts = h("small", {}, step != null && `step ${count(step)} · `, bytes(checkpoint.bytes));
    const title = h(
      "p",
      { class: "name grow" },
      h("b", {}, name),
      is_best && h("span", { class: "state best" }, "best"),
      facts,
    );
    return h("li", {}, title, actions(run, checkpoint));
  };
  return h("ul", { class: "list" }, checkpoints.toReversed().map(row));
}
