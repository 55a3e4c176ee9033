// A field for each option, made from the one definition of the options.

/** @import { Option, Problem, Typed, Values } from "../types.js" */
import { h, update } from "../dom.js";
import { select } from "./controls.js";

/** These show before any search, as do those that are set. */
const MAIN = new Set(
  `pretrained_model_name_or_path train_data_dir output_name trigger_word resolution network_dim network_alpha learning_rate
  max_train_steps train_batch_size save_every_n_steps validation_prompt validation_split`.split(/\s+/),
);

/** @param {Option} option */
function controlFor(option) {
  const id = `option-${option.name}`;
  const choices = option.is_switch ? ["true", "false"] : option.choices;
  if (choices) {
    /** @type {[string, string][]} */
    const named = choices.map((choice) => [choice, choice]);
    return select([["", option.default ? `default: ${option.default}` : "unset"], ...named], { id });
  }
  const attributes = { id, placeholder: option.default, title: option.form, spellcheck: "false", autocomplete: "off" };
  const hasLines = option.is_list || option.name === "sample_prompts";
  return hasLines ? h("textarea", { ...attributes, rows: 2, placeholder: "One on each line" }) : h("input", attributes);
}

/**
 * @param {Option} option
 * @param {(value: Typed | null) => void} change
 */
function optionField(option, change) {
  const control = controlFor(option);
  const messages = h("div", { id: `${control.id}-messages`, class: "stack" });
  const help = h(
    "small",
    { id: `${control.id}-help` },
    option.help.split("`").map((part, at) => (at % 2 ? h("code", {}, part) : part)),
  );
  control.setAttribute("aria-describedby", `${help.id} ${messages.id}`);
  const element = h("div", { class: "option" }, h("label", { for: control.id }, option.name), control, help, messages);

  control.addEventListener("input", () => {
    const lines = control.value.split("\n").filter((line) => line.trim());
    // A lone line of sample_prompts is a file, unless it reads as words.
    const isWords = control instanceof HTMLTextAreaElement && !/\.(txt|toml|json)$/i.test(control.value.trim());
    const asList = option.is_list || isWords || lines.length > 1;
    change(lines.length ? (asList ? lines : control.value) : null);
  });
  /** @param {Typed | undefined} value */
  const show = (value = "") => {
    const text = Array.isArray(value) ? value.join(control instanceof HTMLTextAreaElement ? "\n" : ",") : value;
    // An option takes more spellings than it lists.
    if (control instanceof HTMLSelectElement && ![...control.options].some((own) => own.value === text)) {
      control.append(h("option", { value: text }, text));
    }
    if (control.value !== text) control.value = text;
  };
  /** @type {(problems: string[], warnings: string[]) => void} */
  const remark = (problems, warnings) => {
    control.ariaInvalid = problems.length ? "true" : null;
    update(messages, [problems, warnings], () => [
      problems.map((text) => h("p", { class: "notice bad" }, text)),
      warnings.map((text) => h("p", { class: "notice warning" }, text)),
    ]);
  };
  return { option, element, control, show, remark, messages };
}

/**
 * @param {Option[]} options
 * @param {(name: string, value: Typed | null) => void} change
 */
export function optionsForm(options, change) {
  const fields = options.map((option) => optionField(option, (value) => change(option.name, value)));
  const names = new Set(options.map((option) => option.name));
  /** Once shown for being set, a field stays, even while it is emptied. */
  const kept = new Set(MAIN);
  const search = h("input", {
    type: "search",
    placeholder: `Search all ${options.length} options`,
    "aria-label": "Search the options",
  });
  const showsAll = h("input", { type: "checkbox" });
  const topics = [...Map.groupBy(fields, (own) => own.option.topic)].map(([topic, own]) => ({
    element: h(
      "fieldset",
      {},
      h("legend", {}, topic),
      own.map((each) => each.element),
    ),
    own,
  }));
  const none = h("p", { class: "quiet" }, "No option matches.");

  const applySearch = () => {
    const words = search.value
      .toLowerCase()
      .split(/[\s_]+/)
      .filter(Boolean);
    for (const { option, element, messages } of fields) {
      const text = `${option.name} ${option.topic} ${option.help} ${option.choices}`.toLowerCase();
      const isUsual = showsAll.checked || kept.has(option.name) || messages.hasChildNodes();
      element.hidden = !(words.length ? words.every((word) => text.includes(word)) : isUsual);
    }
    for (const { element, own } of topics) element.hidden = own.every((each) => each.element.hidden);
    none.hidden = topics.some((topic) => !topic.element.hidden);
  };
  search.addEventListener("input", applySearch);
  showsAll.addEventListener("change", applySearch);

  /**
   * The field that the user is typing in stays as it is.
   * @param {Values} values
   */
  const show = (values) => {
    for (const own of fields.filter(({ control }) => control !== document.activeElement))
      own.show(values[own.option.name]);
    for (const name of Object.keys(values)) kept.add(name);
    applySearch();
  };
  /**
   * The option that a problem is about, or else the first one that its text names.
   * @param {Problem} problem
   */
  const optionOf = ({ option, message }) => {
    if (option && names.has(option)) return option;
    return message
      .match(/(?<![\w/\\.])[a-z]\w*(?![\w/\\])/g)
      ?.find((word) => names.has(word) && (word.includes("_") || kept.has(word)));
  };
  /** @type {(problems: Problem[], warnings: string[]) => void} */
  const remark = (problems, warnings) => {
    /** @type {(all: Problem[], name: string) => string[]} */
    const about = (all, name) => all.filter((problem) => optionOf(problem) === name).map((problem) => problem.message);
    const asProblems = warnings.map((message) => ({ message }));
    for (const own of fields) own.remark(about(problems, own.option.name), about(asProblems, own.option.name));
    applySearch();
  };

  applySearch();
  const tools = h("div", { class: "tools" }, search, h("label", {}, showsAll, " Show all"));
  const element = h(
    "section",
    { id: "options", class: "card" },
    h("h2", {}, "Options"),
    tools,
    topics.map((topic) => topic.element),
    none,
  );
  return { element, show, remark };
}
