// Normal noise that matches `torch.randn` on a CPU generator, which is a Mersenne Twister.

const STATE_WORDS = 624;
/** PyTorch turns uniforms into normals in blocks of this many. */
const BLOCK = 16;

export class Noise {
  #state = new Uint32Array(STATE_WORDS);
  #next = 0;
  /** The second normal of a pair drawn for a tensor smaller than a block. @type {number[]} */
  #spare = [];

  /** PyTorch seeds its engine with the low 32 bits. @param {number | bigint} seed */
  constructor(seed) {
    const state = this.#state;
    state[0] = Number(BigInt.asUintN(32, BigInt(seed)));
    for (let i = 1; i < STATE_WORDS; i++)
      state[i] = Math.imul(1812433253, state[i - 1] ^ (state[i - 1] >>> 30)) + i;
  }

  /** A generator that will draw what this one will. */
  copy() {
    const other = new Noise(0);
    other.#state.set(this.#state);
    other.#next = this.#next;
    other.#spare = [...this.#spare];
    return other;
  }

  #word() {
    const [state, at] = [this.#state, this.#next];
    this.#next = (at + 1) % STATE_WORDS;
    const mixed = (state[at] & 0x80000000) | (state[this.#next] & 0x7fffffff);
    state[at] = state[(at + 397) % STATE_WORDS] ^ (mixed >>> 1) ^ (mixed & 1 ? 0x9908b0df : 0);
    let word = state[at] ^ (state[at] >>> 11);
    word ^= (word << 7) & 0x9d2c5680;
    word ^= (word << 15) & 0xefc60000;
    return (word ^ (word >>> 18)) >>> 0;
  }

  #single() {
    const uniform = () => ((this.#word() & 0x1fffff) * 2 ** 32 + this.#word()) / 2 ** 53;
    if (!this.#spare.length) {
      const angle = 2 * Math.PI * uniform();
      const radius = Math.sqrt(-2 * Math.log1p(-uniform()));
      this.#spare = [radius * Math.sin(angle), radius * Math.cos(angle)];
    }
    return this.#spare.pop() ?? 0;
  }

  /** The next tensor of `count` elements. @param {number} count */
  draw(count) {
    const values = new Float32Array(count);
    if (count < BLOCK) return values.map(() => this.#single());
    /** @param {Float32Array} part */
    const fill = (part) => {
      for (let i = 0; i < part.length; i++) part[i] = (this.#word() & 0xffffff) / 2 ** 24;
      for (let first = 0; first + BLOCK <= part.length; first += BLOCK) {
        for (let i = first; i < first + BLOCK / 2; i++) {
          const radius = Math.sqrt(-2 * Math.log(1 - part[i]));
          const angle = Math.fround(Math.fround(2 * Math.PI) * part[i + BLOCK / 2]);
          part[i] = radius * Math.cos(angle);
          part[i + BLOCK / 2] = radius * Math.sin(angle);
        }
      }
    };
    fill(values);
    if (count % BLOCK) fill(values.subarray(count - BLOCK));
    return values;
  }
}
