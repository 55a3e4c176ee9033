// The few choices from which `lorakiln init` makes a config that fits the card.

/** @import { DatasetSummary, Machine, Model, Models } from "../types.js" */
import { get } from "../api.js";
import { fill, h } from "../dom.js";
import { askForModelFolder, WELL_KNOWN } from "../pages/models.js";
import { some } from "../words.js";
import { button, deviceField, field, select } from "./controls.js";

const PURPOSES = [
  ["subject", "A subject", "A person, a character or a thing"],
  ["style", "A style", "A look that all the images share"],
  ["edit", "An edit", "The change from each control image to its image"],
];

/** The options that each choice decides, whatever they were set to before. @type {Record<string, string[]>} */
const DECIDED = {
  dataset: ["train_data_dir", "dataset_name", "dataset_config", "conditioning_data_dir"],
  model: ["pretrained_model_name_or_path", "distilled"],
  trigger_word: ["trigger_word"],
  prompt: ["validation_prompt"],
  distilled: ["distilled"],
  device: ["backend", "device"],
};

/** @param {Model} model */
const isToy = ({ name }) => name === "demo-base.safetensors";

/** @param {Model[]} models */
function modelChoices(models) {
  const here = models.map((own) =>
    h("option", { value: own.model }, isToy(own) ? "The demo's toy, for 64 px only" : `${own.name} (${own.family})`),
  );
  const others = WELL_KNOWN.filter(([id]) => models.every(({ model }) => model !== id));
  return [
    h("option", { value: "" }, "Choose a model"),
    here.length > 0 && h("optgroup", { label: "On this machine" }, here),
    h(
      "optgroup",
      { label: "Downloaded when the run starts" },
      others.map(([value, label]) => h("option", { value }, label)),
    ),
  ];
}

/**
 * @param {URLSearchParams} query It may name the dataset and the model.
 * @param {(decided: string[]) => void} changed It gets the options that the changed choice decides.
 */
export async function wishesForm(query, changed) {
  /** @type {[DatasetSummary[], Models, Machine]} */
  const [datasets, { models }, machine] = await Promise.all([get("datasets"), get("models"), get("machine")]);
  /** @type {[string, string][]} */
  const named = datasets.map(({ id, name, count = 0 }) => [String(id), `${name} (${some(count, "image")})`]);
  const dataset = select([["", "Choose a dataset"], ...named], { name: "dataset" });
  dataset.value = query.get("dataset") ?? (named.length === 1 ? (named[0]?.[0] ?? "") : "");
  const model = h("select", { name: "model" }, modelChoices(models));
  const real = models.filter((own) => !isToy(own));
  model.value = query.get("model") ?? (real.length === 1 ? (real[0]?.model ?? "") : "");
  const addFolder = async () => {
    if (!(await askForModelFolder())) return;
    const chosen = model.value;
    fill(model, modelChoices((await get("models")).models));
    model.value = chosen;
  };

  const radios = PURPOSES.map(([value]) => h("input", { type: "radio", name: "purpose", value }));
  const purpose = () => radios.find((radio) => radio.checked)?.value;
  const suitPurpose = () => {
    const hasPairs = datasets.some(({ id, has_pairs }) => String(id) === dataset.value && has_pairs);
    const suited = hasPairs ? "edit" : purpose() === "style" ? "style" : "subject";
    for (const radio of radios) radio.checked = radio.value === suited;
  };
  suitPurpose();
  dataset.addEventListener("input", suitPurpose);
  const purposes = PURPOSES.map(([, title, text], at) =>
    h("label", { class: "card" }, radios[at], h("b", {}, title), h("small", {}, text)),
  );
  const trigger = h("input", {
    name: "trigger_word",
    placeholder: "such as ohwx",
    spellcheck: "false",
    autocomplete: "off",
  });
  const prompt = h("input", { name: "prompt", placeholder: "such as ohwx on a beach", autocomplete: "off" });
  const distilled = select(
    [
      ["", "Choose"],
      ["true", "Yes, as Turbo is"],
      ["false", "No, it is a base model"],
    ],
    { name: "distilled" },
  );
  const distilledField = field("Is the model distilled?", distilled);
  distilledField.hidden = true;
  const device = deviceField(machine.devices);
  model.addEventListener("input", () => {
    distilled.value = "";
    distilledField.hidden = true;
  });

  const element = h(
    "section",
    { id: "wishes", class: "card stack" },
    h(
      "div",
      { class: "fields" },
      field("Dataset", dataset, h("a", { href: "#/datasets" }, "Add a dataset")),
      h("div", {}, field("Model", model), button("Add a folder of models", addFolder, { class: "link" })),
    ),
    h("fieldset", {}, h("legend", {}, "What should it learn?"), h("div", { class: "fields purposes" }, purposes)),
    h(
      "div",
      { class: "fields" },
      field("Trigger word", trigger, "A rare word that calls it up in a prompt. It leads each caption."),
      field(
        "Prompt for samples",
        prompt,
        "It is sampled as the run goes on. Without it, your captions' shared tags are.",
      ),
      device.element,
      distilledField,
    ),
  );
  element.addEventListener("input", ({ target }) => {
    changed(DECIDED[/** @type {HTMLElement} */ (target).getAttribute("name") ?? ""] ?? []);
  });
  const chosen = () => {
    if (!dataset.value || !model.value) return null;
    return {
      dataset: Number(dataset.value),
      model: model.value,
      purpose: purpose(),
      trigger_word: trigger.value,
      prompt: prompt.value,
      distilled: distilled.value ? distilled.value === "true" : null,
      device: device.chosen(),
    };
  };
  const askIfDistilled = () => {
    distilledField.hidden = false;
  };
  return { element, chosen, askIfDistilled };
}
