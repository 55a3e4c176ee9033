// The devices, their checks and their speed, with a summary to paste into a report.

/** @import { Device, Job, Machine, Visit } from "../types.js" */
import { get, poll, post } from "../api.js";
import { arrange, h, update } from "../dom.js";
import { asChoice, button, copyButton, field, heading, select, usualDevice } from "../parts/controls.js";
import { isActive, jobLine, viewsById } from "../parts/jobs.js";
import { notice } from "../parts/notices.js";
import { bytes } from "../words.js";
import { startDemo } from "./runs.js";

/** @param {Device} device */
function describe({ name, backend, index, driver, memory_bytes, dtypes }) {
  return `${name} (${backend} ${index}, ${driver}): ${bytes(memory_bytes)}, ${dtypes.join(" ")}`;
}

/**
 * Of doctor's hundreds of lines, only those that tell something.
 * @param {string} log
 */
function withoutPassedChecks(log) {
  return log.replace(/^(ok |Checking ).*\n/gm, "").trim();
}

/** @param {Visit} visit */
export async function machinePage({ signal }) {
  /** @type {Machine} */
  const machine = await get("machine");
  const family = select(
    machine.families.map((id) => [id, id]),
    { name: "family" },
  );
  const usual = usualDevice(machine.devices);

  /** @param {Device} device */
  const row = (device) => {
    const { name, backend, index, driver, memory_bytes, software } = device;
    /** @type {(route: string, more?: object) => Promise<void>} */
    const start = (route, more) => post(route, { device: asChoice(device), ...more }).then(refresh);
    const badge = (device === usual || software) && h("span", { class: "state" }, software ? "software" : "default");
    const facts = h(
      "small",
      {},
      `${backend} ${index} · ${bytes(memory_bytes)} · ${device.dtypes.join(", ")} · ${driver}`,
    );
    const actions = [
      button("Check", () => start("doctor"), { title: "doctor: checks every kernel against the CPU" }),
      button("Benchmark", () => start("bench", { family: family.value }), { title: "bench: times a training step" }),
    ];
    const text = h("div", { class: "grow" }, h("p", { class: "name" }, h("b", {}, name), badge), facts);
    return h("li", { "data-backend": backend }, text, h("div", { class: "actions" }, actions));
  };

  const jobs = h("div", { id: "jobs", class: "card stack" });
  const summary = h("pre", { id: "summary" });
  const lineOf = viewsById((/** @type {Job} */ _) => jobLine());
  /** @type {Map<number, string>} */
  const logs = new Map();
  const refresh = async () => {
    /** @type {Job[]} */
    const all = await get("jobs", { kinds: "doctor,bench" });
    arrange(jobs, all.map(lineOf));
    jobs.hidden = !all.length;
    const ended = all.filter((job) => !isActive(job));
    for (const { id } of ended.filter((job) => !logs.has(job.id))) logs.set(id, (await get(`jobs/${id}/log`)).text);
    const head = [`lorakiln ${machine.version} on ${machine.system}`, ...machine.devices.map(describe)].join("\n");
    const results = ended.map((job) => `$ ${job.name}\n${withoutPassedChecks(logs.get(job.id) ?? "")}`);
    const text = [head, ...results].join("\n\n");
    update(summary, text, () => text);
  };
  await poll(signal, refresh);

  const noGpu =
    "No GPU was found, so runs train on the CPU, which is far slower. Install your card's driver, and start lorakiln again.";
  const about =
    "“Check” holds each kernel against the CPU: do that once before you train. “Benchmark” times a step on random weights.";
  return [
    heading("This machine", button("Run the demo", startDemo)),
    h("p", { class: "quiet" }, `The workspace is ${machine.workspace}`),
    usual?.backend === "cpu" && notice("warning", noGpu),
    h("ul", { id: "devices", class: "card list" }, machine.devices.map(row)),
    h("div", { class: "job" }, h("p", { class: "quiet grow" }, about), field("Model to benchmark", family)),
    jobs,
    h(
      "section",
      { class: "card stack" },
      h("div", { class: "job" }, h("h2", { class: "grow" }, "Summary"), copyButton("Copy", summary)),
      summary,
    ),
  ];
}
