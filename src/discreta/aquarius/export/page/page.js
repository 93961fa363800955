/** The page: the form, the progress and the gallery. All that takes time is in worker.js. */

import { Client } from "./client.js";

const SEEDS = 2 ** 32;
const WIDEST_ENLARGED = 128;
const DEVICES = { webgpu: "WebGPU", wasm: "WebAssembly" };

/**
 * @template {Element} T
 * @param {string} selector
 * @param {new () => T} kind
 * @param {ParentNode} parent
 */
function find(selector, kind, parent = document) {
  const element = parent.querySelector(selector);
  if (!(element instanceof kind)) throw new Error(`The page has no ${selector}.`);
  return element;
}

/** @type {import("./worker.js").Manifest} */
const manifest = JSON.parse(find("#manifest", HTMLScriptElement).text);
const form = find("#form", HTMLFormElement);
const promptField = find("#prompt", HTMLTextAreaElement);
const stopButton = find("#stop", HTMLButtonElement);
const gallery = find("#gallery", HTMLElement);
const alert = find("#error", HTMLElement);
const warning = find("#warning", HTMLElement);

const client = new Client(manifest, (received, total) => {
  const [done, all] = [received, total].map((bytes) => (bytes / 1e6).toFixed(1));
  if (received < total) report("Downloading", `${done} of ${all} MB`, received / total);
  else report("Preparing the model", "", 1);
});
let job = new AbortController();

/**
 * @param {string} state What a screen reader announces.
 * @param {string} detail
 * @param {number} share From 0 to 1.
 */
function report(state, detail = "", share = 0) {
  const status = find("#status", HTMLElement);
  if (status.textContent !== state) status.textContent = state;
  find("#detail", HTMLElement).textContent = detail;
  find("#progress", HTMLProgressElement).value = share;
}

/**
 * Do `work` once the model is there, in place of any earlier work.
 * @param {(signal: AbortSignal) => Promise<void> | void} work
 */
async function begin(work) {
  job.abort();
  job = new AbortController();
  const { signal } = job;
  alert.textContent = "";
  warning.textContent = "";
  stopButton.setAttribute("aria-disabled", "false");
  report("Starting");
  try {
    await client.load();
    signal.throwIfAborted();
    await work(signal);
  } catch (error) {
    if (signal.aborted) return;
    alert.textContent = error instanceof Error ? error.message : String(error);
    report("Could not draw");
  }
  if (!signal.aborted) end();
}

function end() {
  job.abort();
  stopButton.setAttribute("aria-disabled", "true");
  for (const figure of gallery.querySelectorAll("figure:not(.drawn)")) figure.remove();
}

function stop() {
  if (job.signal.aborted) return;
  end();
  client.stopLoading();
  report("Stopped");
}

/**
 * @param {string} prompt
 * @param {number[]} seeds
 * @param {AbortSignal} signal
 */
async function draw(prompt, seeds, signal) {
  const started = performance.now();
  const unknown = await client.call("read", prompt);
  signal.throwIfAborted();
  if (unknown.length) {
    const words = unknown.map((word) => `“${word}”`).join(", ");
    warning.textContent = `The model does not know ${words}. All such words look alike to it.`;
  }
  for (const link of gallery.querySelectorAll("a")) URL.revokeObjectURL(link.href);
  gallery.replaceChildren();
  const figures = seeds.map((seed) => addFigure(prompt, seed));
  for (const [index, seed] of seeds.entries()) {
    const state = `Drawing ${index + 1} of ${seeds.length}`;
    report(state, "", index / seeds.length);
    for await (const { step, steps, picture } of client.draw(prompt, seed, signal)) {
      if (picture) figures[index].show(picture);
      report(state, `step ${step} of ${steps}`, (index + step / steps) / seeds.length);
    }
    await figures[index].finish();
    signal.throwIfAborted();
  }
  const device = await client.call("device");
  signal.throwIfAborted();
  const seconds = ((performance.now() - started) / 1000).toFixed(1);
  report(`${seeds.length} of ${seeds.length} drawn`, `${seconds} s on ${DEVICES[device]}`, 1);
}

/**
 * Add an empty picture to the gallery.
 * @param {string} prompt
 * @param {number} seed
 */
function addFigure(prompt, seed) {
  const template = find("#figure", HTMLTemplateElement).content;
  const figure = find("figure", HTMLElement, document.importNode(template, true));
  const canvas = find("canvas", HTMLCanvasElement, figure);
  const link = find("a", HTMLAnchorElement, figure);
  const words = prompt.toLowerCase().match(/[\p{L}\p{M}\p{N}]+/gu) ?? ["image"];
  canvas.width = manifest.width;
  canvas.height = manifest.height;
  canvas.setAttribute("aria-label", `${prompt || "A picture"}, seed ${seed}`);
  find("span", HTMLElement, figure).textContent = `Seed ${seed}`;
  link.setAttribute("aria-label", `Save the picture of seed ${seed}`);
  link.download = `${seed}-${[...words.join("-")].slice(0, 50).join("")}.png`;
  gallery.append(figure);
  return {
    /** @param {ImageData} picture */
    show: (picture) => canvas.getContext("2d")?.putImageData(picture, 0, 0),
    async finish() {
      link.href = URL.createObjectURL(
        await new Promise((done) => canvas.toBlob((png) => png && done(png))),
      );
      link.hidden = false;
      figure.classList.add("drawn");
    },
  };
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const prompt = promptField.value;
  const typed = find("#seed", HTMLInputElement).valueAsNumber;
  const first = Number.isNaN(typed) ? Math.floor(Math.random() * 1e6) : typed;
  const length = find("#count", HTMLInputElement).valueAsNumber;
  const seeds = Array.from({ length }, (_, index) => (first + index) % SEEDS);
  begin((signal) => draw(prompt, seeds, signal));
  // On a phone the pictures lie below the form. With the buttons at the top, Stop stays in reach.
  if (gallery.offsetLeft === form.offsetLeft) find("#buttons", HTMLElement).scrollIntoView();
});
promptField.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
for (const example of document.querySelectorAll("#examples button")) {
  example.addEventListener("click", () => {
    promptField.value = example.textContent;
    form.requestSubmit();
  });
}
stopButton.addEventListener("click", stop);
document.addEventListener("keydown", (event) => event.key === "Escape" && stop());

gallery.classList.toggle("enlarged", manifest.width <= WIDEST_ENLARGED);
gallery.style.setProperty("--width", `${manifest.width}px`);
gallery.style.setProperty("--cell", manifest.width <= WIDEST_ENLARGED ? "max(8rem, 22%)" : "16rem");
find("#unstarted", HTMLElement).remove();
find("#draw", HTMLButtonElement).disabled = false;
begin(() => report("Ready"));
