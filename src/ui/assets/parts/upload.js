// Sends dropped or chosen files, folders and zips to a dataset.

import { post, problemsOf, put } from "../api.js";
import { fill, h } from "../dom.js";
import { count, some } from "../words.js";
import { button } from "./controls.js";
import { dialog } from "./dialogs.js";
import { notice, toast, toastFailure } from "./notices.js";

/** @typedef {{name: string, file: File}} Named */

const AT_ONCE = 4;

/**
 * @param {FileSystemEntry} entry
 * @returns {Promise<Named[]>}
 */
async function filesIn(entry) {
  if (entry.isFile) {
    /** @type {File} */
    const file = await new Promise((resolve, reject) =>
      /** @type {FileSystemFileEntry} */ (entry).file(resolve, reject),
    );
    return [{ name: entry.fullPath.slice(1), file }];
  }
  const reader = /** @type {FileSystemDirectoryEntry} */ (entry).createReader();
  const files = [];
  for (;;) {
    // It gives a hundred at a time.
    /** @type {FileSystemEntry[]} */
    const entries = await new Promise((resolve, reject) => reader.readEntries(resolve, reject));
    if (!entries.length) return files.flat();
    files.push(...(await Promise.all(entries.map(filesIn))));
  }
}

/**
 * Until `signal` is aborted, the whole page takes what is dropped on it.
 * @param {AbortSignal} signal
 * @param {(files: Named[]) => Promise<unknown>} take
 */
export function onDrop(signal, take) {
  const { classList } = document.body;
  addEventListener("dragover", (event) => classList.toggle("dropping", event.dataTransfer?.types.includes("Files")), {
    signal,
  });
  addEventListener("dragleave", () => classList.remove("dropping"), { signal });
  /** @param {DragEvent} event */
  const drop = async ({ dataTransfer }) => {
    classList.remove("dropping");
    const each = [...(dataTransfer?.items ?? [])].map((item) => {
      const entry = item.webkitGetAsEntry();
      const file = item.getAsFile();
      return entry ? filesIn(entry) : file ? [{ name: file.name, file }] : [];
    });
    const files = (await Promise.all(each)).flat();
    if (files.length) await take(files);
  };
  addEventListener("drop", (event) => drop(event).catch(toastFailure), { signal });
}

/**
 * A button that opens the browser's dialog for files, or for a folder.
 * @param {string} label
 * @param {"files" | "folder" | "file"} kind
 * @param {(files: Named[]) => Promise<unknown>} take
 */
export function chooser(label, kind, take) {
  const input = h("input", {
    type: "file",
    name: kind,
    hidden: true,
    multiple: kind === "files",
    webkitdirectory: kind === "folder",
  });
  input.addEventListener("change", () => {
    const files = [...(input.files ?? [])].map((file) => ({ name: file.webkitRelativePath || file.name, file }));
    input.value = "";
    if (files.length) take(files).catch(toastFailure);
  });
  return [button(label, () => input.click()), input];
}

/**
 * @param {number} dataset
 * @param {Named[]} files
 */
export async function upload(dataset, files) {
  const id = crypto.getRandomValues(new BigUint64Array(1)).join();
  const bar = h("progress", { value: 0, max: files.length, "aria-label": "Files sent" });
  const text = h("p", { class: "quiet" }, `0 of ${count(files.length)}`);
  const content = h("div", { class: "stack" }, bar, text);
  const shown = dialog("Adding files", content);
  /** @type {string[]} */
  const leftOut = [];
  const waiting = files.values();
  const sendEach = async () => {
    for (const { name, file } of waiting) {
      const sent = put(`datasets/${dataset}/upload`, file, { upload: id, name });
      const answer = await sent.catch((error) => ({
        left_out: `${name} was not sent: ${problemsOf(error)[0]?.message}`,
      }));
      if (answer.left_out) leftOut.push(answer.left_out);
      bar.value += 1;
      text.textContent = `${count(bar.value)} of ${count(files.length)}`;
    }
  };
  await Promise.all(Array.from({ length: AT_ONCE }, sendEach));
  bar.removeAttribute("value");
  /** @type {{images: number, renamed: number, repeated: number, left_out: string[]}} */
  const added = await post(`datasets/${dataset}/upload`, { upload: id }).finally(() => shown.close());
  leftOut.push(...added.left_out);

  const renamed = added.renamed > 0 && ` ${count(added.renamed)} got a number, since their names were taken.`;
  const repeated = added.repeated > 0 && ` It had ${some(added.repeated, "file")} already.`;
  toast("good", `Added ${some(added.images, "image")}.`, renamed, repeated);
  if (leftOut.length)
    toast(
      "bad",
      `${some(leftOut.length, "file")} left out. `,
      button("Show why", () => showLeftOut(leftOut)),
    );
}

/** @param {string[]} reasons */
function showLeftOut(reasons) {
  const list = h("div", { class: "stack" });
  fill(
    list,
    reasons.slice(0, 500).map((reason) => notice("warning", reason)),
  );
  dialog("Files that were left out", list);
}
