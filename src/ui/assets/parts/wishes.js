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

/** @param {Model[]} models */
function modelChoices(models) {
  const here = models.map(({ model, name, family }) => h("option", { value: model }, `${name} (${family})`));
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
 * @param {() => void} changed
 */
export async function wishesForm(query, changed) {
  /** @type {[DatasetSummary[], Models, Machine]} */
  const [datasets, { models }, machine] = await Promise.all([get("datasets"), get("models"), get("machine")]);
  /** @type {[string, string][]} */
  const named = datasets.map(({ id, name, count = 0 }) => [String(id), `${name} (${some(count, "image")})`]);
  const dataset = select([["", "Choose a dataset"], ...named], { name: "dataset" });
  dataset.value = query.get("dataset") ?? (named.length === 1 ? (named[0]?.[0] ?? "") : "");
  const model = h("select", { name: "model" }, modelChoices(models));
  model.value = query.get("model") ?? (models.length === 1 ? (models[0]?.model ?? "") : "");
  const addFolder = async () => {
    if (!(await askForModelFolder())) return;
    const chosen = model.value;
    fill(model, modelChoices((await get("models")).models));
    model.value = chosen;
  };

  const hasPairs = datasets.some(({ id, has_pairs }) => String(id) === dataset.value && has_pairs);
  const radios = PURPOSES.map(([value]) =>
    h("input", { type: "radio", name: "purpose", value, checked: value === (hasPairs ? "edit" : "subject") }),
  );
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
    { id: "wishes", class: "card stack", oninput: changed },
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
      field("Prompt for samples", prompt, "It is sampled as the run goes on. Without it, the trigger word is."),
      device.element,
      distilledField,
    ),
  );
  const chosen = () => {
    if (!dataset.value || !model.value) return null;
    return {
      dataset: Number(dataset.value),
      model: model.value,
      purpose: radios.find((radio) => radio.checked)?.value,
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
