/** Downloads the model and draws, one step for each call, so that the page can stop at any. */

import { Model } from "./model.js";
import { PromptError } from "./prompts.js";

/**
 * @typedef {object} Manifest What the export tells the page.
 * @property {Record<string, number>} sizes The bytes of each download, by its path.
 * @property {number} width
 * @property {number} height
 * @property {boolean} previews Whether decoding is cheap enough to show every step.
 *
 * @typedef {"webgpu" | "wasm"} Device
 * @typedef {typeof functions} Functions
 * @typedef {{received: number, total: number} | {value: unknown} | {refusal: string}
 *   | {failure: string}} Reply After a failure, the worker is of no more use.
 */

class DownloadError extends Error {
  /** @param {string} path @param {unknown} cause */
  constructor(path, cause) {
    super(`Could not download ${path} (${messageOf(cause)}). Press Draw to try again.`);
  }
}

/** @type {Manifest} */
let manifest;
/** @type {Model} */
let model;
/** @type {AsyncGenerator<import("./model.js").Frame, void>} */
let frames;

const functions = {
  /**
   * @param {Manifest} given
   * @param {string | null} wanted The device that the page's address asks for.
   */
  async load(given, wanted) {
    manifest = given;
    // A GPU that is emulated in software is slower than WebAssembly, so it must be asked for.
    const adapter = wanted !== "wasm" && (await navigator.gpu?.requestAdapter().catch(() => null));
    const hasGpu = adapter && (wanted === "webgpu" || !adapter.info?.isFallbackAdapter);
    model = await (hasGpu ? open("webgpu").catch(withoutGpu) : open("wasm"));
  },

  /**
   * Return the prompt's unknown words, or refuse it.
   * @param {string} prompt
   */
  read: (prompt) => model.prompts?.check(prompt) ?? [],

  /** @param {string} prompt @param {number} seed */
  start(prompt, seed) {
    frames = draw(prompt, seed);
  },

  step: () => frames.next(),
  device: () => model.device,
};

/** @param {string} prompt @param {number} seed */
async function* draw(prompt, seed) {
  try {
    yield* model.draw(prompt, seed, manifest.previews);
  } catch (error) {
    if (model.device === "wasm") throw error;
    model = await withoutGpu(error);
    yield* model.draw(prompt, seed, manifest.previews);
  }
}

/** @param {unknown} error */
function withoutGpu(error) {
  console.warn("WebGPU failed, so WebAssembly takes over:", error);
  return open("wasm");
}

/** @param {Device} device */
async function open(device) {
  const binary = `page/runtime/${device}.wasm`;
  const paths = Object.keys(manifest.sizes).filter((path) => !path.endsWith(".wasm"));
  const files = await downloadAll([...paths, binary]);
  /** @type {typeof import("onnxruntime-common")} */
  const ort = await library(device);
  ort.env.wasm.wasmBinary = files[binary];
  ort.env.logLevel = "error";
  const tokenizers = files["tokenizer.json"] && (await library("tokenizers"));
  return Model.open(ort, tokenizers, files, device);
}

/** @param {string} name */
function library(name) {
  return import(`./runtime/${name}.js`).catch((error) => {
    throw new DownloadError(`page/runtime/${name}.js`, error);
  });
}

/** @param {string[]} paths */
async function downloadAll(paths) {
  const total = paths.reduce((sum, path) => sum + manifest.sizes[path], 0);
  let received = 0;
  const others = new AbortController();
  /** @type {Record<string, Uint8Array>} */
  const files = {};

  /** @param {string} path */
  async function download(path) {
    const address = new URL(`../${path}`, import.meta.url);
    // The host is asked if a cached file is current, or two exports' files could be mixed.
    const response = await fetch(address, { cache: "no-cache", signal: others.signal });
    if (!response.ok) throw new Error(`status ${response.status}`);
    const counter = new TransformStream({
      transform(chunk, stream) {
        received += chunk.length;
        reply({ received, total });
        stream.enqueue(chunk);
      },
    });
    const content = await new Response(response.body?.pipeThrough(counter)).arrayBuffer();
    // Some hosts send a page of their own, or a pointer of Git LFS, in place of a file.
    if (!path.endsWith(".json") && content.byteLength < manifest.sizes[path]) {
      throw new Error(`the host sent ${content.byteLength} of ${manifest.sizes[path]} bytes`);
    }
    files[path] = new Uint8Array(content);
  }

  reply({ received, total });
  const each = paths.map((path) =>
    download(path).catch((error) => {
      others.abort();
      throw new DownloadError(path, error);
    }),
  );
  await Promise.all(each);
  reply({ received: total, total });
  return files;
}

/** @param {unknown} error */
function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {Reply} message */
function reply(message) {
  postMessage(message);
}

/** @param {{name: keyof Functions, values: never[]}} call */
async function answer({ name, values }) {
  try {
    reply({ value: await Reflect.apply(functions[name], undefined, values) });
  } catch (error) {
    if (error instanceof PromptError) return reply({ refusal: error.message });
    console.error(error);
    if (error instanceof DownloadError) return reply({ failure: error.message });
    const cause = messageOf(error).slice(0, 160);
    reply({
      failure: `This browser cannot run the model (${cause}). Try a newer one, or more memory.`,
    });
  }
}

let queue = Promise.resolve();
addEventListener("message", (event) => {
  queue = queue.then(() => answer(event.data));
});
