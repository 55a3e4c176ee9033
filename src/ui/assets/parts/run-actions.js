// What can be done with a run in its state.

/** @import { Job } from "../types.js" */
import { post, remove } from "../api.js";
import { h } from "../dom.js";
import { count } from "../words.js";
import { button, field } from "./controls.js";
import { ask } from "./dialogs.js";
import { isActive } from "./jobs.js";
import { toast } from "./notices.js";

/**
 * The one button that a list has room for.
 * @param {Job} run
 * @param {() => unknown} refresh
 */
export function stopOrResume(run, refresh) {
  /** @param {string} verb */
  const send = (verb) => post(`runs/${run.id}/${verb}`).then(refresh);
  if (run.is_stopping) {
    const warning = h("p", {}, "It is saving its state. If it ends now, the steps since its last state are lost.");
    return button("End at once", () => ask("End it at once?", warning, "End it", () => send("kill")));
  }
  if (isActive(run)) return button("Stop", () => send("stop"), { title: "It saves its state, and can be resumed" });
  if (run.state === "finished" || run.replaced_by) return null;
  return button(run.last_state ? "Resume" : "Start again", () => send("resume"));
}

/**
 * @param {Job} run
 * @param {() => unknown} refresh
 */
function extend(run, refresh) {
  const steps = h("input", { name: "steps", type: "number", min: run.step + 1, value: 2 * run.steps, required: true });
  const hint = `It has done ${count(run.step)}. A learning rate schedule is stretched to the new length.`;
  const submit = () => post(`runs/${run.id}/extend`, { steps: steps.valueAsNumber }).then(refresh);
  return ask("Train for longer", field("Steps in all", steps, hint), "Extend", submit);
}

/** @param {Job} run */
function takeOffList(run) {
  const text = h("p", {}, "Its config, checkpoints and samples stay, in ", h("code", {}, run.folder), ".");
  return ask(`Remove ${run.name} from the list?`, text, "Remove", async () => {
    await remove(`runs/${run.id}`);
    location.hash = "#/runs";
  });
}

/**
 * @param {Job} run
 * @param {() => unknown} refresh
 */
export function allActions(run, refresh) {
  /** @type {(verb: string, what: string) => Promise<void>} */
  const request = async (verb, what) => {
    await post(`runs/${run.id}/${verb}`);
    toast("good", `It will ${what} after the step that it is in.`);
  };
  const isTraining = run.is_training && !run.is_stopping;
  return [
    isTraining && run.prompts.length > 0 && button("Sample now", () => request("sample", "sample its prompts")),
    isTraining && button("Save now", () => request("save", "save a checkpoint")),
    stopOrResume(run, refresh),
    !isActive(run) && run.has_trained && !run.replaced_by && button("Extend", () => extend(run, refresh)),
    h("a", { class: "button", href: `#/new?clone=${run.id}` }, "Clone"),
    run.state !== "running" && button("Remove", () => takeOffList(run)),
  ];
}
