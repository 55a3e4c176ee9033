// One dataset's gallery.

/** @import { Named } from "../parts/upload.js" */
/** @import { CheckedImage, Dataset, DatasetImage, DatasetSummary, Job, Visit } from "../types.js" */
import { get, poll } from "../api.js";
import { arrange, h, update } from "../dom.js";
import { button, heading, select } from "../parts/controls.js";
import { datasetCheck } from "../parts/dataset-check.js";
import {
  askToCaption,
  askToEditTags,
  askToRemove,
  moveToBin,
  showBin,
  undoLastEdit,
} from "../parts/dataset-dialogs.js";
import { imageCard } from "../parts/image-card.js";
import { jobLine } from "../parts/jobs.js";
import { empty, failureNotices, notice } from "../parts/notices.js";
import { chooser, onDrop, upload } from "../parts/upload.js";
import { count, some } from "../words.js";

/** Cards that are added each time the user nears the end of the page. */
const PAGE = 48;
const TAGS_SHOWN = 16;

/** @param {Visit} visit */
export async function datasetPage({ path: [, id], signal }) {
  try {
    return await galleryPage(await get(`datasets/${id}`), signal);
  } catch (error) {
    /** @type {DatasetSummary[]} */
    const all = await get("datasets");
    const unreadable = all.find((own) => String(own.id) === id && own.problem);
    if (!unreadable) throw error;
    return [
      heading(
        unreadable.name,
        button("Remove", () => askToRemove(unreadable)),
      ),
      failureNotices(error),
    ];
  }
}

/**
 * @param {Dataset} first
 * @param {AbortSignal} signal
 */
async function galleryPage(first, signal) {
  let dataset = first;
  /** The images that the check's errors name. @type {Set<string>} */
  let refused = new Set();
  /** @type {Map<string, CheckedImage>} */
  let checked = new Map();
  /** @type {Map<string, ReturnType<typeof imageCard>>} */
  const cards = new Map();
  /** @type {Set<string>} */
  const chosen = new Set();
  /** Those that matched the search when it was made. One whose caption is edited stays where it is. @type {DatasetImage[]} */
  let matching = [];
  let most = PAGE;

  const search = h("input", {
    type: "search",
    placeholder: "Search captions and names",
    "aria-label": "Search captions and names",
  });
  const filter = select(
    [
      ["all", "All images"],
      ["uncaptioned", "Without a caption"],
      ["flawed", "With warnings"],
    ],
    { "aria-label": "Show" },
  );
  const facts = h("p", { class: "quiet" });
  const warnings = h("div", { class: "stack" });
  const tags = h("div", { class: "tags" });
  const selection = h("div", { class: "actions" });
  const gallery = h("ul", { id: "gallery" });
  const more = button("Show more", () => showMore());
  const nothing = h("div");
  const remedy = h("div");
  const check = datasetCheck(dataset.id, signal, (images, problems) => {
    checked = images;
    const words = problems.join("\n").replaceAll("\\", "/");
    const isNamed = (/** @type {string} */ name) => [" ", ":"].some((next) => words.includes(`/${name}${next}`));
    refused = new Set(dataset.images.map((image) => image.name).filter(isNamed));
    const discard = () => saveAll().then(() => moveToBin(dataset, [...refused], reload));
    update(
      remedy,
      [...refused],
      () => refused.size > 0 && button(`Move ${some(refused.size, "such image")} to the bin`, discard),
    );
    renderCards();
  });

  const saveAll = () => Promise.all([...cards.values()].map((card) => card.save()));
  /** @param {DatasetImage} image */
  const cardOf = (image) => {
    const { name } = image;
    const choose = (/** @type {boolean} */ isChosen) => {
      if (isChosen) chosen.add(name);
      else chosen.delete(name);
      renderSelection();
    };
    const saved = (/** @type {string} */ caption) => {
      Object.assign(dataset.images.find((own) => own.name === name) ?? {}, { caption });
      renderFacts();
      check.again(false);
    };
    const card = cards.get(name) ?? imageCard(dataset.id, image, { choose, saved });
    cards.set(name, card);
    card.show(image, { checked: checked.get(name), isRefused: refused.has(name), isChosen: chosen.has(name) });
    return card.element;
  };
  const renderCards = () => {
    arrange(gallery, matching.slice(0, most).map(cardOf));
    more.hidden = matching.length <= most;
    renderSelection();
  };
  const showMore = () => {
    most += PAGE;
    renderCards();
  };
  const renderSelection = () => {
    const chooseAll = () => {
      if (chosen.size) chosen.clear();
      else for (const image of matching) chosen.add(image.name);
      renderCards();
    };
    const names = () => (chosen.size ? [...chosen] : matching.map((image) => image.name));
    update(selection, [chosen.size, matching.length], () => [
      button(chosen.size ? `Clear ${count(chosen.size)} selected` : `Select all ${count(matching.length)}`, chooseAll),
      button("Edit tags", () => saveAll().then(() => askToEditTags(dataset, names(), reload))),
      chosen.size > 0 && button("Delete", () => saveAll().then(() => moveToBin(dataset, names(), reload))),
    ]);
  };
  const renderFacts = () => {
    const uncaptioned = dataset.images.filter((image) => !image.caption.trim()).length;
    const captions = uncaptioned ? `, ${count(uncaptioned)} without a caption` : "";
    facts.textContent = `${some(dataset.images.length, "image")}${captions} · ${dataset.path}`;
  };
  const applySearch = () => {
    const text = search.value.trim().toLowerCase();
    /** @param {DatasetImage} image */
    const passes = ({ name, caption, problem }) => {
      if (filter.value === "uncaptioned" && caption.trim()) return false;
      const isFlawed = problem || refused.has(name) || checked.get(name)?.warnings.length;
      if (filter.value === "flawed" && !isFlawed) return false;
      return caption.toLowerCase().includes(text) || name.toLowerCase().includes(text);
    };
    matching = dataset.images.filter(passes);
    // Nothing that is out of sight may be deleted.
    const names = new Set(matching.map((image) => image.name));
    for (const name of chosen) if (!names.has(name)) chosen.delete(name);
    update(nothing, [dataset.images.length, matching.length], () => {
      if (!dataset.images.length) return empty("Drop images, a folder or a zip here");
      return !matching.length && empty("No image matches");
    });
    renderCards();
  };
  const searchAnew = () => {
    most = PAGE;
    applySearch();
  };
  const render = () => {
    /** @param {[string, number]} tag */
    const chip = ([tag, images]) => {
      const toggle = () => {
        search.value = search.value === tag ? "" : tag;
        searchAnew();
      };
      return button([tag, h("small", {}, ` ${count(images)}`)], toggle, { class: "tag" });
    };
    update(tags, dataset.tags, () =>
      dataset.tags
        .filter(([, images]) => images > 1)
        .slice(0, TAGS_SHOWN)
        .map(chip),
    );
    update(warnings, dataset.warnings, () =>
      dataset.warnings.slice(0, 10).map((warning) => notice("warning", warning)),
    );
    renderFacts();
    applySearch();
    check.element.hidden = !dataset.images.length;
  };
  const fetchAgain = async () => {
    await saveAll();
    dataset = await get(`datasets/${dataset.id}`);
    render();
  };
  const reload = async () => {
    await fetchAgain();
    check.again(true);
  };

  const captioning = jobLine();
  /** @type {Job | undefined} */
  let lastJob;
  const followCaptioning = async () => {
    /** @type {Job[]} */
    const [job] = await get("jobs", { kinds: "caption", subject: dataset.id });
    const earlier = lastJob;
    lastJob = job;
    captioning.show(job?.state === "finished" && !job.warnings.length ? undefined : job);
    if (earlier && job && earlier.state !== job.state && job.ended_at) await reload();
    else if (earlier && job && earlier.done !== job.done) await fetchAgain();
  };
  const caption = async () => {
    await saveAll();
    lastJob = (await askToCaption(dataset)) ?? lastJob;
    await followCaptioning();
  };
  /** @param {Named[]} files */
  const add = (files) => upload(dataset.id, files).finally(reload);

  search.addEventListener("input", searchAnew);
  filter.addEventListener("change", searchAnew);
  const nearingEnd = new IntersectionObserver((entries) => entries.some((own) => own.isIntersecting) && showMore(), {
    rootMargin: "600px",
  });
  nearingEnd.observe(more);
  signal.addEventListener("abort", () => {
    nearingEnd.disconnect();
    saveAll();
  });
  const holdIfUnsaved = (/** @type {Event} */ event) => {
    saveAll();
    if ([...cards.values()].some((card) => card.isUnsaved())) event.preventDefault();
  };
  addEventListener("beforeunload", holdIfUnsaved, { signal });
  onDrop(signal, add);
  render();
  check.again(true);
  await poll(signal, followCaptioning);

  const actions = [
    chooser("Add images", "files", add),
    button("Write captions", caption),
    button("Undo caption change", () => saveAll().then(() => undoLastEdit(dataset, reload))),
    button("Bin", () => showBin(dataset, reload)),
    button("Remove", () => askToRemove(dataset)),
    h("a", { class: "button primary", href: `#/new?dataset=${dataset.id}` }, "Train on this"),
  ];
  const tools = h(
    "div",
    { class: "tools" },
    h("div", { class: "actions grow" }, search, filter, check.resolution),
    selection,
  );
  captioning.element.classList.add("card");
  return [
    heading(dataset.name, ...actions),
    facts,
    captioning.element,
    warnings,
    check.element,
    remedy,
    tools,
    tags,
    nothing,
    gallery,
    more,
  ];
}
