// How far a job has come.

/** @import { Job } from "../types.js" */
import { post, remove } from "../api.js";
import { h, update } from "../dom.js";
import { count, duration } from "../words.js";
import { button } from "./controls.js";
import { notice } from "./notices.js";

/** @param {Job} job */
export function isActive(job) {
  return job.state === "queued" || job.state === "running";
}

/** @param {Job} job */
export function stateBadge(job) {
  return h("span", { class: `state ${job.state}` }, job.is_stopping ? "stopping" : job.state);
}

/** @param {Job} run */
export function timeLeft(run) {
  return run.is_training && run.seconds_per_step ? duration(run.seconds_per_step * (run.steps - run.step)) : null;
}

/** @param {Job} job */
export function activity(job) {
  if (job.state === "queued") return job.devices.length ? `Waiting for ${job.devices.join(" and ")}` : "Starting";
  if (job.state !== "running") return "";
  if (job.is_training) return job.detail ? `Training: ${job.detail}` : "Training";
  return `${job.phase || "Starting"}${job.total ? `: ${count(job.done)} of ${count(job.total)}` : ""}`;
}

/**
 * A run's bar shows its steps, and before those the phase that it is in.
 * @param {Job} job
 */
export function progressBar(job) {
  const showsSteps = job.kind === "train" && (job.is_training || job.state !== "running");
  const [value, max] = showsSteps ? [job.step, job.steps] : [job.done, job.total];
  return h("progress", { value: max ? value : null, max: max || null, "aria-label": `Progress of ${job.name}` });
}

/** A line for a job that is no run: its progress, or why it failed. */
export function jobLine() {
  const text = h("div", { class: "stack grow" });
  const actions = h("div", { class: "actions" });
  const element = h("div", { class: "job", hidden: true }, text, actions);
  /** @param {Job} job */
  const dismiss = async (job) => {
    await remove(`jobs/${job.id}`);
    element.hidden = true;
  };
  /** @param {Job | undefined} job */
  const show = (job) => {
    element.hidden = !job;
    if (!job) return;
    update(text, job, () => [
      h("p", { class: "name" }, h("b", {}, job.name), stateBadge(job), h("small", {}, activity(job))),
      job.state === "running" && progressBar(job),
      job.problems.map((problem) => notice("bad", problem)),
      job.warnings.slice(0, 5).map((warning) => notice("warning", warning)),
    ]);
    update(actions, [job.id, isActive(job)], () =>
      isActive(job) ? button("Stop", () => post(`jobs/${job.id}/stop`)) : button("Dismiss", () => dismiss(job)),
    );
  };
  return { element, show };
}

/**
 * Keeps one view for each item of a list that is fetched again and again.
 * @template {{id: number}} Item
 * @template {{element: HTMLElement, show: (item: Item) => void}} View
 * @param {(item: Item) => View} make
 * @returns {(item: Item) => HTMLElement}
 */
export function viewsById(make) {
  /** @type {Map<number, View>} */
  const views = new Map();
  return (item) => {
    const view = views.get(item.id) ?? make(item);
    views.set(item.id, view);
    view.show(item);
    return view.element;
  };
}
