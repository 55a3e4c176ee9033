// A config as a form and as TOML, each following the other, with its dry run as the user types.

/** @import { Option, Plan, Problem, Typed, Values } from "../types.js" */
import { debounced, post, problemsOf } from "../api.js";
import { fill, h } from "../dom.js";
import { bytes, count, some } from "../words.js";
import { notice } from "./notices.js";
import { optionsForm } from "./options-form.js";

/** @param {Plan} plan */
function planFigures(plan) {
  const memory = [bytes(plan.peak_bytes), h("small", {}, ` of ${bytes(plan.memory_budget_bytes)}`)];
  /** @type {[string, import("../dom.js").Child][]} */
  const all = [
    ["Steps", [count(plan.steps), h("small", {}, ` in ${some(plan.epochs, "epoch")}`)]],
    [
      "Images",
      [
        count(plan.image_files),
        plan.validation_images > 0 && h("small", {}, `, ${plan.validation_images} to validate`),
      ],
    ],
    [plan.device.backend === "cpu" ? "Memory" : "VRAM", memory],
    ["Model", plan.family],
    ["Offloaded", plan.offloaded_bytes && bytes(plan.offloaded_bytes)],
    ["To download", plan.download_bytes && bytes(plan.download_bytes)],
  ];
  const known = all.filter(([, value]) => value);
  return h(
    "dl",
    { class: "figures" },
    known.map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, value))),
  );
}

/**
 * @param {Option[]} options
 * @param {(config: string) => void} changed It is called only once the user has edited something.
 */
export function configEditor(options, changed) {
  const text = h("textarea", { id: "toml", spellcheck: "false", wrap: "off", "aria-label": "The config, in TOML" });
  const verdict = h("div", { id: "plan", class: "stack", "aria-live": "polite" });
  /** What the user has set in the form, and the part of that which is not in the text yet. */
  const edits = {
    all: /** @type {Record<string, Typed | null>} */ ({}),
    waiting: /** @type {Record<string, Typed | null>} */ ({}),
  };
  let isHandWritten = false;

  /** @type {(problems: Problem[], plan?: Plan) => void} */
  const showVerdict = (problems, plan) => {
    verdict.ariaBusy = null;
    form.remark(problems, plan?.warnings ?? []);
    const notes = plan?.notes.length
      ? h(
          "details",
          {},
          h("summary", {}, "Notes"),
          plan.notes.map((note) => h("p", { class: "quiet" }, note)),
        )
      : null;
    fill(
      verdict,
      plan && planFigures(plan),
      problems.map((problem) => notice("bad", problem.message)),
      plan?.sample_prompts === 0 && notice("", "The run will make no samples. Give it a prompt, in validation_prompt."),
      plan?.validation_images === 0 &&
        notice("", "No image is kept for validation, so no checkpoint is named the best. Choose by the samples."),
      plan?.upload && notice("", `Upload: ${plan.upload}`),
      plan?.warnings.map((warning) => notice("warning", warning)),
      notes,
    );
  };
  const check = debounced(300, async () => {
    const config = text.value;
    const outcome = await post("configs/check", { config }).then(
      (plan) => ({ problems: [], plan }),
      (error) => ({ problems: problemsOf(error), plan: undefined }),
    );
    if (config === text.value) showVerdict(outcome.problems, outcome.plan);
  });
  const sync = debounced(200, async () => {
    const config = text.value;
    const set = edits.waiting;
    edits.waiting = {};
    try {
      /** @type {{config: string, values: Values}} */
      const edited = await post("configs/edit", { config, set });
      if (config !== text.value) {
        edits.waiting = { ...set, ...edits.waiting };
        return;
      }
      if (Object.keys(set).length) text.value = edited.config;
      if (!Object.keys(edits.waiting).length) form.show(edited.values);
    } catch {
      // The text is no TOML just now. The check says so, and the form's edits wait for it.
      edits.waiting = { ...set, ...edits.waiting };
    }
    if (isHandWritten || Object.keys(edits.all).length) changed(text.value);
    check();
  });
  const touch = () => {
    verdict.ariaBusy = "true";
    sync();
  };
  const form = optionsForm(options, (name, value) => {
    edits.all[name] = value;
    edits.waiting[name] = value;
    touch();
  });
  text.addEventListener("input", () => {
    isHandWritten = true;
    touch();
  });

  /**
   * @param {string} config
   * @param {boolean} keepsEdits Whether what the user has set in the form is set in this config too.
   */
  const load = (config, keepsEdits) => {
    text.value = config;
    isHandWritten = false;
    edits.all = keepsEdits ? edits.all : {};
    edits.waiting = { ...edits.all };
    touch();
    return sync.now();
  };
  /** With every edit so far. */
  const config = () => sync.now().then(() => text.value);
  /** @param {string[]} names Options that the next config sets anew. */
  const forget = (names) => {
    for (const name of names) delete edits.all[name];
  };
  const giveUpText = () => {
    isHandWritten = false;
  };
  return { form: form.element, text, verdict, load, config, forget, giveUpText, isHandWritten: () => isHandWritten };
}
