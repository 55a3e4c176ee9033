// Shows the page that the address names after its `#`.

/** @import { Child } from "./dom.js" */
/** @import { Visit } from "./types.js" */
import { fill, find, h } from "./dom.js";
import { comparePage } from "./pages/compare.js";
import { datasetPage } from "./pages/dataset.js";
import { datasetsPage } from "./pages/datasets.js";
import { machinePage } from "./pages/machine.js";
import { modelsPage } from "./pages/models.js";
import { newRunPage } from "./pages/new-run.js";
import { runPage } from "./pages/run.js";
import { runsPage } from "./pages/runs.js";
import { failureNotices, toastFailure } from "./parts/notices.js";

/** @type {Record<string, (visit: Visit) => Promise<Child>>} */
const PAGES = {
  runs: (visit) => (visit.path[1] ? runPage(visit) : runsPage(visit)),
  datasets: (visit) => (visit.path[1] ? datasetPage(visit) : datasetsPage(visit)),
  models: modelsPage,
  machine: machinePage,
  new: newRunPage,
  compare: comparePage,
};

const main = find("main");
let visiting = new AbortController();

/** @param {HashChangeEvent} [change] */
async function show(change) {
  visiting.abort();
  visiting = new AbortController();
  const { signal } = visiting;
  const { pathname, searchParams } = new URL(location.hash.replace(/^#\/*/, "/"), "http://page");
  const path = pathname.split("/").filter(Boolean);
  const section = path[0] ?? "runs";
  for (const link of document.querySelectorAll(".top nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#/${section}` ? "page" : null;
  }
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  find("#offline").hidden = true;
  main.ariaBusy = "true";

  const page = Object.hasOwn(PAGES, section) ? PAGES[section] : undefined;
  const home = h("p", {}, h("a", { href: "#/runs" }, "Go to the runs"));
  const shown = page?.({ path, query: searchParams, signal }).catch((error) => [...failureNotices(error), home]);
  const content = (await shown) ?? [h("h1", {}, "There is no such page"), home];
  if (signal.aborted) return;
  fill(main, content);
  main.ariaBusy = null;
  document.title = `${main.querySelector("h1")?.textContent ?? "Error"} · lorakiln`;
  if (change) {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
}

function followTheme() {
  const { style } = document.documentElement;
  style.colorScheme = localStorage.getItem("theme") ?? "";
  find("#theme").addEventListener("click", () => {
    const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    const chosen = (style.colorScheme || usual) === "dark" ? "light" : "dark";
    style.colorScheme = chosen === usual ? "" : chosen;
    localStorage.setItem("theme", style.colorScheme);
  });
}

// The token is in a cookie by now, and must stay out of the history and of screenshots.
history.replaceState(null, "", location.pathname + location.hash);
// A file that is dropped beside its target would take the page's place.
for (const name of ["dragover", "drop"]) {
  addEventListener(name, (event) => {
    if (event instanceof DragEvent && event.dataTransfer?.types.includes("Files")) event.preventDefault();
  });
}
addEventListener("unhandledrejection", (event) => toastFailure(event.reason));
addEventListener("hashchange", show);
followTheme();
show();
