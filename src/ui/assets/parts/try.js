// A prompt box for a run's checkpoints. One checkpoint, strength and prompt give an image, and more give a grid.

/** @import { Job, Machine, RunFiles, Values } from "../types.js" */
import { address, get, pause, poll, post, put, remove } from "../api.js";
import { arrange, fill, h, update } from "../dom.js";
import { count, valuesIn } from "../words.js";
import { button, deviceField, field } from "./controls.js";
import { viewImages } from "./dialogs.js";
import { jobLine, viewsById } from "./jobs.js";
import { empty, failureNotices } from "./notices.js";

/** @param {Job} first */
function result({ id, name, kind }) {
  const line = jobLine();
  const element = h("li", { class: `card ${kind}` });
  const source = address(`jobs/${id}/image`);
  const discard = button("Delete", () => remove(`jobs/${id}`).then(() => element.remove()), { class: "plain" });
  /** @param {Job} job */
  const show = (job) => {
    line.show(job);
    update(element, job.state === "finished", () => {
      if (job.state !== "finished") return line.element;
      const open = () => viewImages([{ source, label: name }], 0);
      const image = button(h("img", { src: source, alt: name, loading: "lazy" }), open, { class: "picture" });
      const warnings = job.warnings.map((warning) => h("p", { class: "notice warning" }, warning));
      return [h("figure", {}, image, h("figcaption", {}, h("span", { class: "grow" }, name), discard)), warnings];
    });
  };
  return { element, show };
}

/**
 * @param {Job} run
 * @param {string | null} wanted A checkpoint's name.
 * @param {AbortSignal} signal
 */
export async function tryTab(run, wanted, signal) {
  /** @type {[RunFiles, Machine, {values: Values}]} */
  const [{ checkpoints }, machine, { values }] = await Promise.all([
    get(`runs/${run.id}/files`),
    get("machine"),
    get(`runs/${run.id}/config`),
  ]);
  if (!checkpoints.length) {
    return empty("There is no checkpoint to try yet", h("p", {}, "While the run trains, “Save now” makes one."));
  }
  const first = wanted ?? (checkpoints.find((own) => own.is_best) ?? checkpoints.at(-1))?.name;
  const boxes = checkpoints.map(({ name }) => h("input", { type: "checkbox", value: name, checked: name === first }));
  const labels = checkpoints.map(({ name, step }, at) =>
    h("label", {}, boxes[at], name, step != null && h("small", {}, count(step))),
  );
  const tickAll = () => {
    const isTicked = !boxes.every((box) => box.checked);
    for (const box of boxes) box.checked = isTicked;
  };

  const prompt = h(
    "textarea",
    { name: "prompt", rows: 3, required: true },
    run.prompts[0] ?? String(values.trigger_word ?? ""),
  );
  const strengths = h("input", {
    name: "strengths",
    value: "1",
    required: true,
    pattern: " *(-?[0-9]*\\.?[0-9]+,?( +|$))+",
    title: "Numbers with a decimal point, and spaces between them, such as 0.5 0.8 1",
  });
  const hasControl = "validation_image" in values;
  const [side, otherSide] = hasControl ? [] : String(values.resolution ?? "").split(/[,x ]+/);
  /** @type {(name: string, value?: string, step?: string) => HTMLInputElement} */
  const numeric = (name, value, step) =>
    h("input", { name, type: "number", min: 0, value, step, placeholder: "usual" });
  const numbers = {
    seed: numeric("seed", "0"),
    width: numeric("width", side),
    height: numeric("height", otherSide ?? side),
    steps: numeric("steps"),
    cfg: numeric("cfg", undefined, "any"),
  };
  const negative = h("input", { name: "negative" });
  const control = h("input", { name: "control", type: "file", accept: "image/*", multiple: true });
  const device = deviceField(machine.devices);
  const problems = h("div", { class: "stack" });

  const generate = async () => {
    const store = async (/** @type {File} */ file) =>
      (await put(`runs/${run.id}/control`, file, { name: file.name })).name;
    const given = Object.entries(numbers).filter(([, input]) => input.value !== "");
    await post(`runs/${run.id}/try`, {
      seed: 0,
      ...Object.fromEntries(given.map(([name, input]) => [name, input.valueAsNumber])),
      checkpoints: boxes.filter((box) => box.checked).map((box) => box.value),
      strengths: valuesIn(strengths.value).map(Number),
      prompts: prompt.value.split("\n").filter((line) => line.trim()),
      negative: negative.value || null,
      controls: await Promise.all([...(control.files ?? [])].map(store)),
      device: device.chosen(),
    });
    await refresh();
  };
  const form = h(
    "form",
    { id: "try", class: "card stack" },
    field("Prompt", prompt, "One on each line."),
    h(
      "fieldset",
      {},
      h("legend", {}, "Checkpoints ", button("all", tickAll, { class: "plain" })),
      h("div", { class: "ticks" }, labels),
    ),
    field(
      "Strength",
      strengths,
      "Several strengths, such as 0.5 0.8 1, or several checkpoints or prompts, make a grid.",
    ),
    h(
      "div",
      { class: "fields" },
      field("Width", numbers.width),
      field("Height", numbers.height),
      field("Seed", numbers.seed),
    ),
    h(
      "details",
      { class: "stack" },
      h("summary", {}, "More"),
      h("div", { class: "fields" }, field("Steps", numbers.steps), field("Guidance", numbers.cfg)),
      field("Negative prompt", negative),
      field("Control image", control, "For a ControlNet, or a model that edits, which takes several."),
      device.element,
    ),
    problems,
    h("button", { class: "primary" }, "Generate"),
  );
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    // The second click of a double one.
    if (form.ariaBusy) return;
    form.ariaBusy = "true";
    fill(problems);
    await Promise.all([generate().catch((error) => fill(problems, failureNotices(error))), pause(400)]);
    form.ariaBusy = null;
  });

  const results = h("ul", { id: "tried" });
  const none = empty(
    "Images appear here",
    h("p", {}, "Each waits until its device is free, and goes before the runs in the queue."),
  );
  const resultOf = viewsById(result);
  const refresh = async () => {
    /** @type {Job[]} */
    const jobs = await get("jobs", { kinds: "sample,grid", subject: run.id });
    arrange(results, jobs.map(resultOf));
    none.hidden = jobs.length > 0;
  };
  await poll(signal, refresh);
  return h("div", { class: "try" }, form, h("div", {}, none, results));
}
