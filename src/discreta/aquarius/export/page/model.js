/** The graphs and the sampler's table, as draw.py uses them. docs/onnx.md describes both. */

import { Noise } from "./noise.js";
import { Prompts } from "./prompts.js";

/**
 * @import { InferenceSession, Tensor } from "onnxruntime-common"
 * @typedef {typeof import("onnxruntime-common")} Runtime
 * @typedef {{timestep: number, guidance: number, estimate: number[], latents: number,
 *   estimates: number[], noise: number}} Step
 * @typedef {{latents: number[], clip: boolean, steps: Step[]}} Sampling
 * @typedef {{step: number, steps: number, picture?: ImageData}} Frame
 */

export class Model {
  /**
   * @param {Runtime} ort
   * @param {import("./worker.js").Device} device
   * @param {Record<string, InferenceSession>} graphs
   * @param {Sampling} sampling
   * @param {Prompts} [prompts] An unconditional model has none.
   */
  constructor(ort, device, graphs, sampling, prompts) {
    this.ort = ort;
    this.device = device;
    this.graphs = graphs;
    this.sampling = sampling;
    this.prompts = prompts;
  }

  /**
   * @param {Runtime} ort
   * @param {typeof import("@huggingface/tokenizers") | undefined} tokenizers
   * @param {Record<string, Uint8Array>} files
   * @param {import("./worker.js").Device} device
   */
  static async open(ort, tokenizers, files, device) {
    /** @type {Record<string, InferenceSession>} */
    const graphs = {};
    for (const [path, content] of Object.entries(files)) {
      if (!path.endsWith(".onnx")) continue;
      graphs[path] = await ort.InferenceSession.create(content, {
        executionProviders: [device],
        logSeverityLevel: 3,
      });
    }
    /** @param {string} path */
    const json = (path) => JSON.parse(new TextDecoder().decode(files[path]));
    const prompts = tokenizers && new Prompts(tokenizers, json("tokenizer.json"));
    return new Model(ort, device, graphs, json("sampling.json"), prompts);
  }

  /**
   * Yield after each step. The last frame has the picture, and with `previews` all have one.
   * @param {string} prompt
   * @param {number} seed
   * @param {boolean} previews
   * @returns {AsyncGenerator<Frame, void>}
   */
  async *draw(prompt, seed, previews) {
    const { latents, clip, steps } = this.sampling;
    const texts = [await this.#encode([prompt]), await this.#encode([prompt, ""])];
    const noise = new Noise(seed);
    let x = noise.normal(latents.reduce((product, side) => product * side));
    /** @type {Float32Array[]} Newest first. */
    const estimates = [];
    for (const [index, step] of steps.entries()) {
      const output = await this.#denoise(x, step, texts);
      const clean = combine(step.estimate, [x, output]);
      estimates.unshift(clip ? clean.map((value) => Math.max(-1, Math.min(1, value))) : clean);
      const shares = [step.latents, step.noise, ...step.estimates];
      x = combine(shares, [x, noise.normal(x.length), ...estimates]);
      if (!x.every(Number.isFinite)) throw new Error("it gave values that are not finite");
      const shown = index === steps.length - 1 ? x : previews && estimates[0];
      const picture = shown ? await this.#decode(shown) : undefined;
      yield { step: index + 1, steps: steps.length, picture };
    }
  }

  /**
   * Return the denoiser's inputs that come from the texts.
   * @param {string[]} texts
   */
  async #encode(texts) {
    const { prompts, ort } = this;
    if (!prompts) return {};
    const rows = texts.map((text) => prompts.encode(text));
    const shape = [rows.length, prompts.length];
    const ids = rows.flatMap((row) => row.ids);
    const mask = rows.flatMap((row) => row.mask);
    return this.graphs["text_encoder.onnx"].run({
      input_ids: new ort.Tensor("int64", ids, shape),
      attention_mask: new ort.Tensor("int64", mask, shape),
    });
  }

  /**
   * @param {Float32Array} x
   * @param {Step} step
   * @param {Record<string, Tensor>[]} texts For one pass, and for the two of guidance.
   */
  async #denoise(x, { timestep, guidance }, texts) {
    const passes = guidance === 1 ? 1 : 2;
    const batch = new Float32Array(passes * x.length).map((_, index) => x[index % x.length]);
    const { output } = await this.graphs["unet.onnx"].run({
      latents: new this.ort.Tensor(batch, [passes, ...this.sampling.latents]),
      timestep: new this.ort.Tensor(new Float32Array(passes).fill(timestep), [passes]),
      ...texts[passes - 1],
    });
    const rows = /** @type {Float32Array} */ (output.data);
    const [positive, negative] = [rows.subarray(0, x.length), rows.subarray(-x.length)];
    return combine([guidance, 1 - guidance], [positive, negative]);
  }

  /** @param {Float32Array} x */
  async #decode(x) {
    const latents = new this.ort.Tensor(x, [1, ...this.sampling.latents]);
    const { images } = await this.graphs["decoder.onnx"].run({ latents });
    const [, , height, width] = images.dims;
    const planes = /** @type {Float32Array} */ (images.data);
    const area = height * width;
    const picture = new ImageData(width, height);
    picture.data.fill(255);
    for (const [index, value] of planes.entries()) {
      picture.data[4 * (index % area) + Math.floor(index / area)] = 255 * value;
    }
    return picture;
  }
}

/**
 * Return the sum of the first arrays, each times its share.
 * @param {number[]} shares
 * @param {Float32Array[]} arrays
 */
function combine(shares, arrays) {
  return arrays[0].map((_, at) => shares.reduce((sum, share, n) => sum + share * arrays[n][at], 0));
}
