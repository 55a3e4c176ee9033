// Keeps the check of a dataset up to date: its warnings, and each image's bucket, crop and flaws.

/** @import { CheckedImage, Job } from "../types.js" */
import { debounced, get, pause, post, problemsOf } from "../api.js";
import { h, update } from "../dom.js";
import { some } from "../words.js";
import { select } from "./controls.js";
import { activity, isActive } from "./jobs.js";
import { notice, warningList } from "./notices.js";

const RESOLUTIONS = ["64", "256", "512", "768", "1024", "1536"];

/**
 * @param {number} dataset
 * @param {AbortSignal} signal
 * @param {(images: Map<string, CheckedImage>, problems: string[]) => void} show
 */
export function datasetCheck(dataset, signal, show) {
  const element = h("div", { id: "check", class: "stack" });
  const key = `resolution of dataset ${dataset}`;
  const resolution = select(
    RESOLUTIONS.map((side) => [side, `Crops at ${side} px`]),
    { "aria-label": "The resolution to check at" },
  );
  resolution.value = localStorage.getItem(key) ?? "1024";
  let version = 0;

  /** @param {string[]} problems */
  const showProblems = (problems) => update(element, problems, () => problems.map((problem) => notice("bad", problem)));
  const check = async () => {
    const started = version;
    /** @type {Job} */
    let job = await post(`datasets/${dataset}/check`, { resolution: Number(resolution.value) });
    while (isActive(job)) {
      const text = `Checking the images. ${activity(job)}`;
      // Earlier warnings stay, so that the page does not jump under the user's typing.
      if (!element.querySelector(".warning, .good")) update(element, text, () => notice("", text));
      await pause(400);
      if (signal.aborted || started !== version) return;
      job = await get(`jobs/${job.id}`);
    }
    /** @type {{images: Record<string, CheckedImage>, warnings: string[]}} */
    const { images, warnings } = await get(`datasets/${dataset}/check`);
    show(new Map(Object.entries(images)), job.problems);
    if (job.problems.length) return showProblems(job.problems);
    update(element, warnings, () => {
      if (warnings.length) return warningList(`The check has ${some(warnings.length, "warning")}`, warnings);
      return notice("good", "The check found no duplicates, small images, hard crops or poor captions.");
    });
  };
  const due = debounced(2000, async () => {
    if (!signal.aborted) await check().catch((error) => showProblems(problemsOf(error).map((own) => own.message)));
  });
  /** @param {boolean} atOnce */
  const again = (atOnce) => {
    version += 1;
    due();
    if (atOnce) due.now();
  };
  resolution.addEventListener("change", () => {
    localStorage.setItem(key, resolution.value);
    again(true);
  });
  return { element, resolution, again };
}
