// The queue, and the runs that have ended.

/** @import { Job, Machine, Visit } from "../types.js" */
import { address, get, poll, post } from "../api.js";
import { arrange, h, update } from "../dom.js";
import { asChoice, button, heading, usualDevice } from "../parts/controls.js";
import { activity, isActive, progressBar, stateBadge, timeLeft, viewsById } from "../parts/jobs.js";
import { toast } from "../parts/notices.js";
import { stopOrResume } from "../parts/run-actions.js";
import { count, date, number } from "../words.js";

export async function startDemo() {
  /** @type {Machine} */
  const machine = await get("machine");
  const { id } = await post("demo", { device: asChoice(usualDevice(machine.devices)) });
  location.hash = `#/runs/${id}`;
}

function welcome() {
  /** @type {(href: string, title: string, text: string) => HTMLElement} */
  const step = (href, title, text) =>
    h("li", {}, h("a", { class: "card", href }, h("h3", {}, title), h("p", {}, text)));
  return h(
    "section",
    { class: "welcome" },
    h("h2", {}, "From a folder of photos to a LoRA"),
    h(
      "ol",
      {},
      step("#/datasets", "Add your images", "Drop in a folder or a zip. 20 to 30 good ones are enough for a subject."),
      step("#/models", "Choose a model", "Point at ComfyUI's folder, or download one from the Hub."),
      step("#/new", "Train", "lorakiln finds settings that fit your card, and names the best checkpoint."),
    ),
    h("p", {}, "Or see a whole run first. The demo teaches a tiny built-in model to draw a smiley, with no download."),
    button("Run the demo", startDemo, { class: "primary" }),
  );
}

/** @param {Job} run */
function summary(run) {
  const left = timeLeft(run);
  const parts = [
    `${count(run.step)} of ${count(run.steps)} steps`,
    run.loss != null && `loss ${number(run.loss)}`,
    run.best && `best at step ${count(run.best.step)}`,
    left ? `${left} left` : activity(run) || date(run.ended_at ?? run.added_at),
  ];
  return parts.filter(Boolean).join(" · ");
}

/** @param {Visit} visit */
export async function runsPage({ signal }) {
  /** @type {Job[]} */
  let runs = [];
  const chosen = new Set();

  /** @param {Job} first */
  const row = ({ id, name }) => {
    const box = h("input", { type: "checkbox", "aria-label": `Compare ${name}` });
    box.addEventListener("change", () => (box.checked ? chosen.add(id) : chosen.delete(id)));
    const cover = h("div", { class: "cover" });
    const badge = h("div");
    const text = h("div", { class: "stack" });
    const actions = h("div", { class: "actions" });
    const title = h("div", { class: "name" }, h("a", { href: `#/runs/${id}` }, name), h("small", {}, `#${id}`), badge);
    const element = h(
      "li",
      { class: "run", "data-id": id },
      box,
      cover,
      h("div", { class: "grow" }, title, text),
      actions,
    );
    /** @param {Job} run */
    const show = (run) => {
      const sample = run.replaced_by ? null : run.last_sample;
      const source = sample && address(`runs/${id}/image`, { name: sample, side: 128 });
      update(cover, source, () => source && h("img", { src: source, alt: "", loading: "lazy" }));
      update(badge, [run.state, run.is_stopping], () => stateBadge(run));
      update(text, run, () => [
        h("small", {}, summary(run)),
        run.state === "running" && progressBar(run),
        run.problems[0] && h("small", { class: "cause" }, run.problems[0]),
      ]);
      const waiting = runs.filter((other) => other.state === "queued");
      const place = waiting.indexOf(run);
      /** @type {(sign: string, label: string, to: number) => HTMLElement | false} */
      const mover = (sign, label, to) =>
        place >= 0 &&
        to in waiting &&
        button(sign, () => post(`runs/${id}/move`, { place: to }).then(refresh), { "aria-label": label, title: label });
      update(actions, [run.state, run.is_stopping, place, waiting.length], () => [
        mover("↑", "Start it earlier", place - 1),
        mover("↓", "Start it later", place + 1),
        stopOrResume(run, refresh),
      ]);
    };
    return { element, show };
  };
  const rowOf = viewsById(row);

  const search = h("input", { type: "search", placeholder: "Search runs", "aria-label": "Search runs" });
  const compare = () => {
    if (chosen.size < 2) return toast("warning", "Tick two runs or more, and then compare them.");
    location.hash = `#/compare?runs=${[...chosen].join(",")}`;
  };
  const tools = h("div", { class: "actions" }, search, button("Compare", compare));
  const queued = h("ul", { id: "queue", class: "card list" });
  const ended = h("ul", { id: "ended", class: "card list" });
  const queueSection = h("section", {}, h("h2", {}, "Queue"), queued);
  const endedSection = h("section", {}, h("h2", {}, "Ended"), ended);
  const start = welcome();
  const noMatch = h("p", { class: "quiet" }, "No run has that name.");

  const render = () => {
    const matching = runs.filter((run) => run.name.toLowerCase().includes(search.value.toLowerCase()));
    const inState = (/** @type {string} */ state) => matching.filter((run) => run.state === state);
    const newestFirst = matching.filter((run) => !isActive(run)).sort((a, b) => b.id - a.id);
    arrange(queued, [...inState("running"), ...inState("queued")].map(rowOf));
    arrange(ended, newestFirst.map(rowOf));
    queueSection.hidden = !queued.children.length;
    endedSection.hidden = !ended.children.length;
    start.hidden = runs.length > 0;
    tools.hidden = !runs.length;
    noMatch.hidden = !runs.length || matching.length > 0;
  };
  const refresh = async () => {
    runs = await get("runs");
    render();
  };
  search.addEventListener("input", render);
  await poll(signal, refresh);
  return [heading("Runs", tools), start, queueSection, endedSection, noMatch];
}
