// Several runs side by side: their curves, the options in which they differ, and their samples.

/** @import { Job, RunFiles, Sample, Visit } from "../types.js" */
import { get, poll } from "../api.js";
import { h, showCharts, update } from "../dom.js";
import { field, heading } from "../parts/controls.js";
import { viewImages } from "../parts/dialogs.js";
import { isActive, stateBadge } from "../parts/jobs.js";
import { sampleFigure, stepLabel, viewed } from "../parts/samples.js";
import { count, number } from "../words.js";

/** @typedef {{runs: Job[], html: string, options: {name: string, values: (string | null)[]}[]}} Comparison */

/** @param {Comparison} comparison */
function table({ runs, options }) {
  /** @type {(label: string, cells: (Node | string)[]) => HTMLElement} */
  const row = (label, cells) =>
    h(
      "tr",
      {},
      h("th", { scope: "row" }, label),
      cells.map((cell) => h("td", {}, cell)),
    );
  const title = (/** @type {Job} */ run) =>
    h("th", { scope: "col" }, h("a", { href: `#/runs/${run.id}` }, `${run.name} #${run.id}`));
  const best = (/** @type {Job} */ { best }) => (best ? `${number(best.loss)} at step ${count(best.step)}` : "–");
  const rows = [
    row("State", runs.map(stateBadge)),
    row(
      "Steps done",
      runs.map((run) => count(run.step)),
    ),
    row("Lowest validation loss", runs.map(best)),
    ...options.map(({ name, values }) =>
      row(
        name,
        values.map((value) => value ?? "unset"),
      ),
    ),
  ];
  const same = !options.length && h("p", { class: "quiet" }, "Their options are all the same.");
  return [h("table", {}, h("thead", {}, h("tr", {}, h("td"), runs.map(title))), h("tbody", {}, rows)), same];
}

/**
 * For each prompt, each run's last sample up to `step`.
 * @param {Job[]} runs
 * @param {Sample[][]} samples
 * @param {number} step
 */
function sampleRows(runs, samples, step) {
  const newest = runs.flatMap((run, at) => {
    const own = new Map(
      (samples[at] ?? []).filter((sample) => sample.step <= step).map((sample) => [sample.prompt, sample]),
    );
    return [...own.values()].map((sample) => ({ run, sample }));
  });
  return [...Map.groupBy(newest, ({ run, sample }) => run.prompts[sample.prompt] ?? "")].flatMap(([prompt, cells]) => {
    const images = cells.map(({ run, sample }) => viewed(run, sample));
    const figures = cells.map(({ run, sample }, at) =>
      sampleFigure(run, sample, `${run.name} #${run.id}, ${stepLabel(sample.step)}`, () => viewImages(images, at)),
    );
    return [h("p", {}, prompt), h("div", { class: "row wrapping" }, figures)];
  });
}

/** @param {Visit} visit */
export async function comparePage({ query, signal }) {
  const charts = h("section", { id: "charts" });
  const options = h("section", { id: "differences", class: "card wide" });
  const slider = h("input", { type: "range", min: 0, max: 0 });
  const shownStep = h("span");
  const rows = h("div");
  const section = h(
    "section",
    { id: "samples", class: "card stack" },
    h("h2", {}, "Samples"),
    field("Up to", slider, shownStep),
    rows,
  );
  /** @type {Job[]} */
  let runs = [];
  /** @type {Sample[][]} */
  let samples = [];

  const renderSamples = () => {
    const steps = [...new Set(samples.flat().map((sample) => sample.step))].sort((a, b) => a - b);
    const isAtEnd = slider.value === slider.max;
    slider.max = String(steps.length - 1);
    if (isAtEnd) slider.value = slider.max;
    const step = steps[slider.valueAsNumber] ?? 0;
    shownStep.textContent = stepLabel(step);
    section.hidden = !steps.length;
    update(rows, [step, samples.flat().length], () => sampleRows(runs, samples, step));
  };
  const refresh = async () => {
    if (runs.length && !runs.some(isActive)) return;
    /** @type {Comparison} */
    const comparison = await get("comparison", { runs: query.get("runs") ?? "" });
    /** @type {RunFiles[]} */
    const files = await Promise.all(comparison.runs.map((run) => get(`runs/${run.id}/files`)));
    runs = comparison.runs;
    samples = files.map((own) => own.samples);
    showCharts(charts, comparison.html);
    update(options, runs, () => table(comparison));
    renderSamples();
  };
  slider.addEventListener("input", renderSamples);
  await poll(signal, refresh, 3000);
  return [heading("Compare"), charts, options, section];
}
