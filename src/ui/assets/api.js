// Requests to the server.

/** @import { Problem } from "./types.js" */
import { find } from "./dom.js";

const OFFLINE = "lorakiln does not answer. Runs go on without it: start `lorakiln ui` again, and this page follows.";

export class Failure extends Error {
  /**
   * @param {Problem[]} problems
   * @param {number} status 0 if there was no answer.
   */
  constructor(problems, status) {
    super(problems.map((problem) => problem.message).join("\n"));
    this.problems = problems;
    this.status = status;
  }
}

/**
 * @param {unknown} error
 * @returns {Problem[]}
 */
export function problemsOf(error) {
  return error instanceof Failure ? error.problems : [{ message: String(error) }];
}

/**
 * @param {string} route
 * @param {Record<string, string | number>} query
 */
export function address(route, query = {}) {
  const parameters = new URLSearchParams(Object.entries(query).map(([name, value]) => [name, String(value)]));
  return `api/v1/${route}${parameters.size ? `?${parameters}` : ""}`;
}

/**
 * @param {string} method
 * @param {string} url
 * @param {Blob | object} [body]
 * @returns {Promise<any>}
 */
async function request(method, url, body) {
  const sent = body instanceof Blob ? body : JSON.stringify(body);
  // A short request is finished even if the tab closes.
  const keepalive = typeof sent === "string" && sent.length < 10_000 && method === "PUT";
  const response = await fetch(url, { method, body: sent ?? null, keepalive }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (response?.ok && answer != null) return answer;
  if (response && answer?.problems) throw new Failure(answer.problems, response.status);
  if (response?.status === 413) throw new Failure([{ message: "The file is too large for the proxy." }], 413);
  throw new Failure([{ message: OFFLINE }], 0);
}

/** @type {(route: string, query?: Record<string, string | number>) => Promise<any>} */
export const get = (route, query) => request("GET", address(route, query));
/** @type {(route: string, body?: Blob | object, query?: Record<string, string>) => Promise<any>} */
export const post = (route, body, query) => request("POST", address(route, query), body);
/** @type {(route: string, body: Blob | object, query?: Record<string, string>) => Promise<any>} */
export const put = (route, body, query) => request("PUT", address(route, query), body);
/** @type {(route: string) => Promise<any>} */
export const remove = (route) => request("DELETE", address(route));

/** @param {number} milliseconds */
export function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/**
 * Calls `refresh` now, and then until `signal` is aborted. Slow answers are asked for less often, since they take the
 * processor from the run.
 * @param {AbortSignal} signal
 * @param {() => Promise<unknown>} refresh
 * @param {number} milliseconds
 */
export async function poll(signal, refresh, milliseconds = 1000) {
  const timed = async () => {
    const start = performance.now();
    await refresh();
    return performance.now() - start;
  };
  let took = await timed();
  const banner = find("#offline");
  const loop = async () => {
    for (;;) {
      await pause(Math.min(Math.max(milliseconds, 10 * took), 10_000));
      if (signal.aborted) return;
      if (document.hidden) continue;
      try {
        took = await timed();
        banner.hidden = true;
      } catch (error) {
        banner.textContent = problemsOf(error)[0]?.message ?? OFFLINE;
        banner.hidden = signal.aborted;
      }
    }
  };
  loop();
}

/**
 * A function that does `work` once its calls have rested, and never twice at once. Its `now` does what is due at once.
 * @param {number} milliseconds
 * @param {() => Promise<unknown>} work
 */
export function debounced(milliseconds, work) {
  let timer = 0;
  let isDue = false;
  let last = Promise.resolve();
  const now = () => {
    clearTimeout(timer);
    const turn = last.then(async () => {
      if (!isDue) return;
      isDue = false;
      await work();
    });
    last = turn.catch(() => {});
    return turn;
  };
  const later = () => {
    isDue = true;
    clearTimeout(timer);
    timer = setTimeout(now, milliseconds);
  };
  return Object.assign(later, { now });
}
