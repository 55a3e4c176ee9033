// A run's samples: a row for each prompt, and a column for each step.

/** @import { Job, Sample } from "../types.js" */
import { address } from "../api.js";
import { fill, h } from "../dom.js";
import { count } from "../words.js";
import { button } from "./controls.js";
import { viewImages } from "./dialogs.js";

const MOST_STEPS = 24;

/** @param {number} step */
export function stepLabel(step) {
  return step ? `step ${count(step)}` : "before";
}

/**
 * @param {Job} run
 * @param {Sample} sample
 */
export function viewed(run, sample) {
  const label = `${run.name}, ${stepLabel(sample.step)}: ${run.prompts[sample.prompt] ?? ""} (seed ${sample.seed})`;
  return { source: address(`runs/${run.id}/image`, { name: sample.name }), label };
}

/**
 * @param {Job} run
 * @param {Sample} sample
 * @param {string} caption
 * @param {() => void} open
 */
export function sampleFigure(run, sample, caption, open) {
  const source = address(`runs/${run.id}/image`, { name: sample.name, side: 384, version: sample.version });
  const image = h("img", { src: source, alt: viewed(run, sample).label, loading: "lazy" });
  const isBest = run.best?.step === sample.step;
  const label = h("figcaption", {}, caption, isBest && ", best");
  return h("figure", { class: isBest && "chosen" }, button(image, open, { class: "picture" }), label);
}

/**
 * @param {Job} run
 * @param {Sample[]} samples
 */
export function sampleGrid(run, samples) {
  const steps = [...new Set(samples.map((sample) => sample.step))];
  const grid = h("div", { class: "stack" });
  /** @param {number} most */
  const render = (most) => {
    const stride = Math.ceil(steps.length / most) || 1;
    const shown = new Set(
      steps.filter((step, at) => at % stride === 0 || step === run.best?.step || at === steps.length - 1),
    );
    const rows = [...Map.groupBy(samples, (sample) => sample.prompt)].flatMap(([prompt, own]) => {
      const open = (/** @type {Sample} */ sample) => () =>
        viewImages(
          own.map((each) => viewed(run, each)),
          own.indexOf(sample),
        );
      const byStep = new Map(own.map((sample) => [sample.step, sample]));
      const cells = [...shown].map((step) => {
        const sample = byStep.get(step);
        return sample ? sampleFigure(run, sample, stepLabel(step), open(sample)) : h("figure");
      });
      const text = h("p", { class: "prompt" }, run.prompts[prompt] ?? `Prompt ${prompt + 1}`);
      return [text, h("div", { class: "row" }, cells)];
    });
    const table = h("div", { class: "rows" }, rows);
    table.style.setProperty("--columns", String(shown.size));
    const more = shown.size < steps.length && button(`Show all ${count(steps.length)} steps`, () => render(Infinity));
    fill(grid, h("div", { class: "scroller" }, table), more);
  };
  render(MOST_STEPS);
  return grid;
}
