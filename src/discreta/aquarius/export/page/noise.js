/**
 * The noise of `torch.randn` on a CPU, so that a seed draws here what it draws in Python.
 * The generator is the Mersenne Twister, MT19937 (Matsumoto and Nishimura, 1998).
 */

const WORDS = 624;
const BLOCK = 16;

export class Noise {
  #state = new Uint32Array(WORDS);
  #index = 0;

  /** @param {number} seed */
  constructor(seed) {
    const state = this.#state;
    state[0] = seed;
    for (let i = 1; i < WORDS; i++) {
      state[i] = Math.imul(1812433253, state[i - 1] ^ (state[i - 1] >>> 30)) + i;
    }
  }

  /**
   * Return standard normal values. For fewer than 16, torch has another method and other values.
   * @param {number} count
   */
  normal(count) {
    const values = this.#uniform(Math.max(count, BLOCK));
    for (let start = 0; start + BLOCK <= values.length; start += BLOCK) {
      boxMuller(values.subarray(start, start + BLOCK));
    }
    if (values.length % BLOCK) values.set(boxMuller(this.#uniform(BLOCK)), values.length - BLOCK);
    return values.subarray(0, count);
  }

  /** @param {number} length */
  #uniform(length) {
    return Float32Array.from({ length }, () => (this.#word() & 0xffffff) / 2 ** 24);
  }

  #word() {
    const state = this.#state;
    const i = this.#index;
    this.#index = (i + 1) % WORDS;
    const joined = (state[i] & 0x80000000) | (state[this.#index] & 0x7fffffff);
    state[i] = state[(i + 397) % WORDS] ^ (joined >>> 1) ^ (joined & 1 ? 0x9908b0df : 0);
    let word = state[i];
    word ^= word >>> 11;
    word ^= (word << 7) & 0x9d2c5680;
    word ^= (word << 15) & 0xefc60000;
    return word ^ (word >>> 18);
  }
}

/**
 * Turn a block of uniform values into normal ones, in place, pairing its two halves.
 * @param {Float32Array} block
 */
function boxMuller(block) {
  for (let i = 0; i < BLOCK / 2; i++) {
    const radius = Math.sqrt(-2 * Math.log(1 - block[i]));
    const angle = 2 * Math.PI * block[i + BLOCK / 2];
    block[i] = radius * Math.cos(angle);
    block[i + BLOCK / 2] = radius * Math.sin(angle);
  }
  return block;
}
