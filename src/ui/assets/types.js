// What the API sends.

/**
 * @typedef {object} Job
 * @property {number} id
 * @property {string} kind
 * @property {string} name
 * @property {"queued" | "running" | "stopped" | "failed" | "finished"} state
 * @property {string[]} devices
 * @property {string} folder
 * @property {string | null} output
 * @property {number} step
 * @property {number} steps
 * @property {number | null} loss
 * @property {number | null} validation_loss
 * @property {number | null} seconds_per_step
 * @property {number} peak_bytes
 * @property {string[]} prompts
 * @property {string | null} last_sample
 * @property {{step: number, loss: number, file: string} | null} best
 * @property {string | null} last_state
 * @property {number} last_state_step
 * @property {number} files_written
 * @property {boolean} has_trained
 * @property {number | null} replaced_by
 * @property {number} added_at
 * @property {number | null} started_at
 * @property {number | null} ended_at
 * @property {string} phase
 * @property {number} done
 * @property {number | null} total
 * @property {string} detail
 * @property {boolean} is_training
 * @property {boolean} is_stopping
 * @property {string[]} warnings
 * @property {string[]} problems
 */

/** @typedef {{message: string, option?: string | null}} Problem */
/** @typedef {{name: string, step: number, prompt: number, seed: string, version: string}} Sample */
/**
 * @typedef {object} Checkpoint
 * @property {string} name
 * @property {number | null} step
 * @property {number} bytes
 * @property {boolean} is_best
 * @property {boolean} is_folder
 * @property {boolean} has_embeddings
 */
/** @typedef {{samples: Sample[], checkpoints: Checkpoint[]}} RunFiles */

/** @typedef {{name: string, version: string}} ImageFile */
/**
 * @typedef {ImageFile & {caption: string, stand_in?: string, problem?: string, mask?: ImageFile, controls?: ImageFile[]}}
 *   DatasetImage
 */
/** @typedef {{id: number, name: string, path: string, is_in_workspace: boolean}} DatasetFolder */
/** @typedef {DatasetFolder & {images: DatasetImage[], tags: [string, number][], warnings: string[]}} Dataset */
/**
 * @typedef {DatasetFolder & {count?: number, uncaptioned?: number, has_pairs?: boolean, covers?: ImageFile[],
 *   problem?: string}} DatasetSummary
 */
/** @typedef {{width: number, height: number, crop: number[], warnings: string[]}} CheckedImage */

/** @typedef {{what: string, option: string, found: string | null, hub_id: string | null}} Part */
/** @typedef {{name: string, model: string, family: string, bytes: number | null, parts: Part[]}} Model */
/** @typedef {{models: Model[], others: string[], folders: {id: number, path: string}[], lora_folders: string[]}} Models */

/**
 * @typedef {object} Device
 * @property {string} backend
 * @property {number} index
 * @property {string} name
 * @property {string} driver
 * @property {boolean} software
 * @property {boolean} default
 * @property {number} memory_bytes
 * @property {string[]} dtypes
 */
/**
 * @typedef {{version: string, system: string, workspace: string, devices: Device[], families: string[],
 *   captioner: string}} Machine
 */

/**
 * @typedef {object} Option
 * @property {string} name
 * @property {string} topic
 * @property {string} help
 * @property {string} form
 * @property {boolean} is_switch
 * @property {boolean} is_list
 * @property {string[] | null} choices
 * @property {string | null} default
 */
/** @typedef {string | string[]} Typed */
/** @typedef {Record<string, Typed>} Values */

/**
 * @typedef {object} Plan
 * @property {{name: string, backend: string}} device
 * @property {string} family
 * @property {number} steps
 * @property {number} epochs
 * @property {number} image_files
 * @property {number} validation_images
 * @property {number} sample_prompts
 * @property {number} peak_bytes
 * @property {number} memory_budget_bytes
 * @property {number} offloaded_bytes
 * @property {number} download_bytes
 * @property {string | null} upload
 * @property {string[]} warnings
 * @property {string[]} notes
 */

/**
 * What a page is opened with. Its `signal` is aborted when the user leaves it.
 * @typedef {{path: string[], query: URLSearchParams, signal: AbortSignal}} Visit
 */

export {};
