/** The page's end of worker.js: its functions, called as if they were here. */

/** @import { Functions, Manifest, Reply } from "./worker.js" */

export class Client {
  /** @type {Worker | undefined} */
  #worker;
  /** @type {Promise<void> | undefined} */
  #loading;
  #isLoaded = false;
  /** @type {{resolve: (value: never) => void, reject: (error: Error) => void}[]} Oldest first. */
  #waiting = [];

  /**
   * @param {Manifest} manifest
   * @param {(received: number, total: number) => void} onDownload
   */
  constructor(manifest, onDownload) {
    this.manifest = manifest;
    this.onDownload = onDownload;
  }

  /** Resolve once the model is ready. After a failure, the next call tries again. */
  load() {
    this.#loading ??= this.#open();
    return this.#loading;
  }

  stopLoading() {
    if (!this.#isLoaded) this.#close(new Error("Stopped."));
  }

  /**
   * @template {keyof Functions} Name
   * @param {Name} name
   * @param {Parameters<Functions[Name]>} values
   * @returns {Promise<Awaited<ReturnType<Functions[Name]>>>}
   */
  call(name, ...values) {
    return new Promise((resolve, reject) => {
      if (!this.#worker) throw new Error("The model has stopped. Press Draw to try again.");
      this.#worker.postMessage({ name, values });
      this.#waiting.push({ resolve, reject });
    });
  }

  /**
   * Yield each step of a picture. The next is asked for only while `signal` allows.
   * @param {string} prompt
   * @param {number} seed
   * @param {AbortSignal} signal
   */
  async *draw(prompt, seed, signal) {
    await this.call("start", prompt, seed);
    for (;;) {
      signal.throwIfAborted();
      const { done, value } = await this.call("step");
      signal.throwIfAborted();
      if (done) return;
      yield value;
    }
  }

  async #open() {
    if (!globalThis.WebAssembly || !globalThis.Worker) {
      throw new Error("This browser cannot run the model: it lacks WebAssembly or web workers.");
    }
    this.#worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
    this.#worker.onmessage = (event) => this.#receive(event.data);
    this.#worker.onerror = (event) => {
      const cause = event.message ?? "a script could not be downloaded, or the browser is too old";
      this.#close(new Error(`The model could not run: ${cause}. Press Draw to try again.`));
    };
    await this.call("load", this.manifest, new URLSearchParams(location.search).get("device"));
    this.#isLoaded = true;
  }

  /** @param {Reply} reply */
  #receive(reply) {
    if ("received" in reply) this.onDownload(reply.received, reply.total);
    else if ("failure" in reply) this.#close(new Error(reply.failure));
    else if ("refusal" in reply) this.#waiting.shift()?.reject(new Error(reply.refusal));
    else this.#waiting.shift()?.resolve(/** @type {never} */ (reply.value));
  }

  /** @param {Error} error */
  #close(error) {
    if (this.#worker) this.#worker.onmessage = null;
    this.#worker?.terminate();
    this.#worker = undefined;
    this.#loading = undefined;
    this.#isLoaded = false;
    for (const { reject } of this.#waiting.splice(0)) reject(error);
  }
}
