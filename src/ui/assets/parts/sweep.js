// The values of one or two options, each combination of which is a run.

/** @import { Option } from "../types.js" */
import { h } from "../dom.js";
import { valuesIn } from "../words.js";
import { field, inputWithOffers } from "./controls.js";

/**
 * @param {Option[]} options
 * @param {(runs: number) => void} changed
 */
export function sweepForm(options, changed) {
  /** @type {[string, string][]} */
  const offers = options.map(({ name }) => [name, ""]);
  const rows = [
    ["learning_rate", "1e-4 2e-4 4e-4"],
    ["network_dim", "8 16 32"],
  ].map(([option, example], at) => ({
    name: inputWithOffers(`sweep-option-${at}`, offers, { placeholder: option }),
    values: h("input", { id: `sweep-values-${at}`, placeholder: example, spellcheck: "false" }),
  }));
  /** @returns {Record<string, string[]>} */
  const chosen = () => {
    const named = rows.map(({ name: { input }, values }) => [
      input.value.trim() || input.placeholder,
      valuesIn(values.value),
    ]);
    return Object.fromEntries(named.filter(([, values]) => values?.length));
  };
  const count = () => changed(Object.values(chosen()).reduce((runs, values) => runs * values.length, 1));
  const element = h(
    "details",
    { id: "sweep", class: "stack", oninput: count },
    h("summary", {}, "Sweep: try several values"),
    rows.map(({ name, values }) =>
      h("div", { class: "fields" }, field("Option", name.element), field("Values", values)),
    ),
    h("small", {}, "Put spaces between the values. Each combination is a run, and all have one seed."),
  );
  return { element, chosen };
}
