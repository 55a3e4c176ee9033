// A new run: from a few choices, another trainer's config, or an earlier run.

/** @import { Named } from "../parts/upload.js" */
/** @import { Option, Visit } from "../types.js" */
import { debounced, get, post, problemsOf } from "../api.js";
import { fill, h } from "../dom.js";
import { configEditor } from "../parts/config-editor.js";
import { button, heading } from "../parts/controls.js";
import { empty, failureNotices, notice } from "../parts/notices.js";
import { sweepForm } from "../parts/sweep.js";
import { chooser, onDrop } from "../parts/upload.js";
import { wishesForm } from "../parts/wishes.js";

/** The config that was being edited in this tab, against a reload or a click on a link. */
const UNSENT = "unsent config";

/** @param {Visit} visit */
export async function newRunPage({ query, signal }) {
  /** @type {Option[]} */
  const options = await get("options");
  const unsent = sessionStorage.getItem(UNSENT);
  const editor = configEditor(options, (config) => signal.aborted || sessionStorage.setItem(UNSENT, config));
  const origin = h("div", { id: "origin", class: "stack", "aria-live": "polite" });
  const workbench = h("div", { class: "workbench", hidden: true });
  const hint = empty(
    "Choose a dataset and a model",
    h(
      "p",
      {},
      "Or drop in a config of kohya, ai-toolkit, OneTrainer or musubi-tuner, or an adapter that one of them trained.",
    ),
  );
  /** Whether the config came from elsewhere than the choices, which then do not describe it. */
  let isAdopted = false;

  /** @type {(config: string, keepsEdits: boolean) => Promise<void>} */
  const load = (config, keepsEdits) => {
    hint.hidden = true;
    workbench.hidden = false;
    fill(refusals);
    return editor.load(config, keepsEdits);
  };
  const draft = debounced(400, async () => {
    const chosen = wishes.chosen();
    if (isAdopted || signal.aborted) return;
    if (!chosen) {
      workbench.hidden = true;
      hint.hidden = false;
      return fill(origin);
    }
    fill(origin, notice("", "Finding the settings that fit your card…"));
    const isCurrent = () => !isAdopted && JSON.stringify(chosen) === JSON.stringify(wishes.chosen());
    try {
      const { config } = await post("configs/draft", chosen);
      if (!isCurrent()) return;
      if (editor.isHandWritten()) return offerNewConfig();
      fill(origin);
      await load(config, true);
    } catch (error) {
      if (!isCurrent()) return;
      if (editor.isHandWritten()) return offerNewConfig();
      // The config of other choices must not be taken for this one's.
      workbench.hidden = true;
      hint.hidden = true;
      fill(origin, failureNotices(error), h("a", { href: `#/datasets/${chosen.dataset}` }, "Open the dataset"));
      if (problemsOf(error).some(({ message }) => message.includes("Set distilled"))) wishes.askIfDistilled();
    }
  });
  const draftNow = () => {
    isAdopted = false;
    editor.giveUpText();
    wishes.element.hidden = false;
    workbench.hidden = true;
    hint.hidden = false;
    fill(origin);
    draft();
    draft.now();
  };
  const offerNewConfig = () => {
    const replace = button("Make a new config", draftNow);
    fill(origin, notice("warning", "You have edited the TOML, so these choices do not change it. ", replace));
  };
  const wishes = await wishesForm(query, (decided) => {
    editor.forget(decided);
    if (editor.isHandWritten()) offerNewConfig();
    else draft();
  });

  /** @type {(config: string, from: string, more?: HTMLElement[]) => Promise<void>} */
  const adopt = (config, from, more = []) => {
    isAdopted = true;
    wishes.element.hidden = true;
    const startOver = button("Start from a dataset and a model instead", draftNow);
    fill(origin, notice("", h("div", { class: "job" }, h("b", { class: "grow" }, from), startOver)), more);
    return load(config, false);
  };
  /** @param {Named[]} files */
  const importFile = async ([first, ...others]) => {
    if (!first) return;
    /** @type {{config: string, left_out: string[], warnings: string[]}} */
    const { config, left_out, warnings } = await post("configs/import", first.file, { name: first.file.name });
    const passedOver = others.length ? ["Only the first of the dropped files was read."] : [];
    await adopt(config, `Imported from ${first.file.name}`, [
      ...left_out.map((text) => notice("bad", `Not carried over: ${text}`)),
      ...[...passedOver, ...warnings].map((text) => notice("warning", text)),
    ]);
  };
  onDrop(signal, importFile);

  const refusals = h("div", { id: "refusals", class: "stack" });
  workbench.addEventListener("input", () => fill(refusals));
  const queueRuns = async () => {
    fill(refusals);
    await draft.now();
    if (workbench.hidden) return;
    try {
      const { id, ids } = await post("runs", { config: await editor.config(), sweep: sweep.chosen() });
      sessionStorage.removeItem(UNSENT);
      location.hash = ids.length > 1 ? "#/runs" : `#/runs/${id}`;
    } catch (error) {
      fill(refusals, h("b", {}, "Nothing was queued."), failureNotices(error));
    }
  };
  const start = button("Start training", queueRuns, { id: "start", class: "primary" });
  const sweep = sweepForm(options, (runs) => fill(start, runs > 1 ? `Queue ${runs} runs` : "Start training"));
  const plan = h(
    "section",
    { class: "card stack" },
    h("div", { class: "job" }, h("h2", { class: "grow" }, "The plan"), start),
    refusals,
    editor.verdict,
    sweep.element,
  );
  fill(
    workbench,
    h("div", { class: "side" }, plan, h("section", { class: "card toml" }, h("h2", {}, "The config"), editor.text)),
    editor.form,
  );

  const cloned = query.get("clone");
  if (cloned) await adopt((await get(`runs/${Number(cloned)}/config`)).clone, `A clone of run #${Number(cloned)}`);
  else draftNow();
  const restore = unsent && button("Restore the last config", () => adopt(unsent, "The config that you were editing"));
  return [
    heading("New run", restore, chooser("Import a config", "file", importFile)),
    wishes.element,
    origin,
    hint,
    workbench,
  ];
}
