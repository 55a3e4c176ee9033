// One run: how it goes, what it has made, and why it ended.

/** @import { Child } from "../dom.js" */
/** @import { Job, RunFiles, Visit } from "../types.js" */
import { get, poll } from "../api.js";
import { h, showCharts, update } from "../dom.js";
import { checkpointList, recommendation } from "../parts/checkpoints.js";
import { copyButton } from "../parts/controls.js";
import { activity, isActive, progressBar, stateBadge, timeLeft } from "../parts/jobs.js";
import { empty, notice, warningList } from "../parts/notices.js";
import { allActions } from "../parts/run-actions.js";
import { sampleGrid } from "../parts/samples.js";
import { tryTab } from "../parts/try.js";
import { bytes, count, number, some } from "../words.js";

const TABS = [
  ["", "Overview"],
  ["try", "Try"],
  ["log", "Log"],
  ["config", "Config"],
];

/** @param {Job} run */
function figures(run) {
  /** @type {[string, Child][]} */
  const all = [
    ["Step", [count(run.step), h("small", {}, ` of ${count(run.steps)}`)]],
    ["Recent loss", run.loss != null && number(run.loss)],
    ["Validation loss", run.validation_loss != null && number(run.validation_loss)],
    ["Per step", run.seconds_per_step && `${run.seconds_per_step.toFixed(2)} s`],
    [run.devices.includes("CPU") ? "Memory" : "VRAM", run.peak_bytes && bytes(run.peak_bytes)],
    ["Time left", timeLeft(run)],
  ];
  const known = all
    .filter(([, value]) => value)
    .map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value)));
  return [
    h("div", { class: "job" }, h("dl", { class: "figures grow" }, known), h("small", {}, activity(run))),
    progressBar(run),
  ];
}

/** @param {Job} run */
function endNotices(run) {
  const goesOn = run.last_state
    ? `“Resume” goes on after step ${count(run.last_state_step)}.`
    : "It has no state to go on from.";
  const mend = [
    h("a", { href: `#/new?clone=${run.id}` }, "Change the options in a clone"),
    ", or read ",
    h("a", { href: `#/runs/${run.id}/log` }, "the log"),
    ".",
  ];
  const title = run.state === "failed" ? "The run failed. " : "The run stopped unexpectedly. ";
  const later = run.replaced_by && h("a", { href: `#/runs/${run.replaced_by}` }, `Run #${run.replaced_by}`);
  return [
    run.problems.length > 0 && notice("bad", h("b", {}, title), run.problems.join("\n"), h("p", {}, goesOn, " ", mend)),
    run.state === "stopped" && !run.problems.length && !later && notice("", h("b", {}, "The run is stopped. "), goesOn),
    later &&
      notice(
        "warning",
        later,
        ` has taken this run's output_dir and output_name. Unless it set overwrite, these files are now in ${run.output}.previous-N.`,
      ),
    run.warnings.length > 0 && warningList(`The run has ${some(run.warnings.length, "warning")}`, run.warnings),
  ];
}

/**
 * @param {() => Job} current
 * @param {AbortSignal} signal
 */
async function overviewTab(current, signal) {
  const best = h("div", { class: "stack" });
  const advice = h("div", { class: "stack" });
  const charts = h("section", { id: "charts" });
  const samples = h("section", { id: "samples", class: "card" });
  const checkpoints = h("section", { id: "checkpoints", class: "card" });
  const waiting = empty("Nothing to show yet", h("p", {}, "Charts and samples come with the first step."));
  const chartsShown = { key: "" };
  const filesShown = { key: "" };
  /** @type {(shown: {key: string}, state: unknown[], fetchAndShow: () => Promise<void>) => Promise<void>} */
  const ifChanged = async (shown, state, fetchAndShow) => {
    if (shown.key === state.join()) return;
    await fetchAndShow();
    shown.key = state.join();
  };

  const refreshCharts = (run = current()) =>
    ifChanged(chartsShown, [run.step, run.state], async () => {
      /** @type {{html: string, advice: {title: string, text: string, is_warning: boolean}[]}} */
      const answer = await get(`runs/${run.id}/charts`);
      showCharts(charts, answer.html);
      update(advice, answer.advice, () =>
        answer.advice.map(({ title, text, is_warning }) =>
          notice(is_warning ? "warning" : "", h("b", {}, `${title}. `), text),
        ),
      );
    });
  const refreshFiles = (run = current()) =>
    ifChanged(filesShown, [run.files_written, run.state], async () => {
      /** @type {RunFiles} */
      const files = await get(`runs/${run.id}/files`);
      waiting.hidden = run.has_trained || !isActive(run);
      samples.hidden = !files.samples.length;
      checkpoints.hidden = !files.checkpoints.length;
      update(best, [files.checkpoints, run.state], () => recommendation(run, files.checkpoints));
      update(samples, [files.samples, run.best], () => [h("h2", {}, "Samples"), sampleGrid(run, files.samples)]);
      update(checkpoints, files.checkpoints, () => [
        h("h2", {}, "Checkpoints"),
        checkpointList(run, files.checkpoints),
      ]);
    });
  await Promise.all([poll(signal, refreshCharts), poll(signal, refreshFiles)]);
  return [waiting, best, advice, samples, charts, checkpoints];
}

/**
 * @param {Job} run
 * @param {AbortSignal} signal
 */
async function logTab(run, signal) {
  const text = h("pre", { id: "log", tabindex: 0 });
  const place = h("small", { class: "grow" });
  await poll(signal, async () => {
    const log = await get(`runs/${run.id}/log`);
    update(text, log.text, () => log.text || "The run has printed nothing yet.");
    update(place, log.path, () => `The whole log is ${log.path}`);
  });
  return h(
    "section",
    { class: "card stack" },
    h("div", { class: "job" }, place, copyButton("Copy", text)),
    h("div", { class: "tail" }, text),
  );
}

/** @param {Job} run */
async function configTab(run) {
  const text = h("pre", { id: "config" }, (await get(`runs/${run.id}/config`)).config);
  const place = h(
    "small",
    { class: "grow" },
    `It is config.toml in ${run.folder}, which \`lorakiln train\` reads too.`,
  );
  return h("section", { class: "card stack" }, h("div", { class: "job" }, place, copyButton("Copy", text)), text);
}

/** @param {Visit} visit */
export async function runPage({ path: [, id, tab = ""], query, signal }) {
  /** @type {Job} */
  let run = await get(`runs/${id}`);
  const badge = h("div", { id: "state", "aria-live": "polite" });
  const actions = h("div", { class: "actions" });
  const progress = h("div", { class: "stack" });
  const notices = h("div", { id: "notices" });
  const render = () => {
    update(badge, [run.state, run.is_stopping], () => stateBadge(run));
    update(actions, [run.state, run.is_stopping, run.is_training, run.steps, run.replaced_by], () =>
      allActions(run, refresh),
    );
    update(progress, run, () => figures(run));
    update(notices, [run.state, run.problems, run.warnings, run.replaced_by], () => endNotices(run));
  };
  const refresh = async () => {
    run = await get(`runs/${id}`);
    render();
  };
  await poll(signal, refresh);

  const link = (/** @type {string[]} */ [own, label]) =>
    h("a", { href: `#/runs/${run.id}/${own}`, "aria-current": own === tab ? "page" : null }, label);
  const content = () => {
    if (tab === "try") return tryTab(run, query.get("checkpoint"), signal);
    if (tab === "log") return logTab(run, signal);
    return tab === "config" ? configTab(run) : overviewTab(() => run, signal);
  };
  return [
    h("div", { class: "heading" }, h("div", { class: "name" }, h("h1", {}, run.name), badge), actions),
    progress,
    h("nav", { class: "tabs", "aria-label": "Parts of the run" }, TABS.map(link)),
    notices,
    await content(),
  ];
}
