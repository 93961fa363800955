/** From a prompt to the tokens that Python's library tokenizers gives for it. */

/**
 * @typedef {{type: string, [key: string]: unknown}} Stage A normalizer or a pre-tokenizer.
 * @typedef {object} TokenizerFile
 * @property {Stage | null} normalizer
 * @property {Stage | null} pre_tokenizer
 * @property {{unk_token?: string, unk_id?: number}} model
 * @property {{strategy: {Fixed: number}, pad_id: number}} padding
 */

// biome-ignore lint/suspicious/noControlCharactersInRegex: Python's `str.split` splits at them
const SPACES = /[\p{White_Space}\x1c-\x1f]+/u;
const WORD = String.raw`\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}`;
const BYTE_LEVEL = String.raw`'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+`;
const RARE_HAN = String.raw`[\x{20000}-\x{2A6DF}\x{2A700}-\x{2B81F}\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}]`;
const LONGEST_TOKEN = 100; // in characters. It bounds the work on a text of any length.
const MOST_UNKNOWN = 5;

export class PromptError extends Error {}

export class Prompts {
  /**
   * @param {typeof import("@huggingface/tokenizers")} library
   * @param {TokenizerFile} file
   */
  constructor(library, file) {
    const stages = {
      normalizer: asInPython(file.normalizer),
      pre_tokenizer: asInPython(file.pre_tokenizer),
    };
    this.tokenizer = new library.Tokenizer(
      { ...file, ...stages },
      { unk_token: file.model.unk_token },
    );
    this.length = file.padding.strategy.Fixed;
    this.padding = file.padding.pad_id;
    this.unknown = file.model.unk_id ?? this.tokenizer.token_to_id(file.model.unk_token ?? "");
  }

  /** @param {string} prompt */
  encode(prompt) {
    const text = prompt.split(SPACES).filter(Boolean).join(" ");
    const ids = text.length <= LONGEST_TOKEN * this.length && this.tokenizer.encode(text).ids;
    if (!ids || ids.length > this.length) {
      const found = ids
        ? `${ids.length} tokens (words, or parts of words)`
        : `${text.length} characters`;
      throw new PromptError(
        `The prompt is too long: it has ${found}, and this model reads ${this.length} tokens. Shorten it.`,
      );
    }
    const places = [...Array(this.length).keys()];
    return {
      ids: places.map((place) => ids[place] ?? this.padding),
      mask: places.map((place) => Number(place < ids.length)),
    };
  }

  /**
   * Return the first few words that the tokenizer does not know. Throw if the prompt is too long.
   * @param {string} prompt
   */
  check(prompt) {
    this.encode(prompt);
    const words = new Set(prompt.match(new RegExp(`[${WORD}]+|[^${WORD}\\s]+`, "gu")));
    /** @param {string} word */
    const isUnknown = (word) =>
      this.tokenizer
        .encode(word, { add_special_tokens: false })
        .ids.some((id) => id === this.unknown);
    return [...words].filter(isUnknown).slice(0, MOST_UNKNOWN);
  }
}

/**
 * Restate the stages that the JavaScript library reads otherwise than Python's outside ASCII.
 * @param {Stage | null} stage
 * @returns {Stage | null}
 */
function asInPython(stage) {
  /** @param {string} Regex */
  const keep = (Regex) => ({ type: "Split", pattern: { Regex }, invert: true });
  /** @param {string} Regex @param {string} content */
  const replace = (Regex, content) => ({ type: "Replace", pattern: { Regex }, content });
  const sigma = replace("Σ", "σ"); // JavaScript lowers it to ς at the end of a word
  switch (stage?.type) {
    case "Sequence": {
      const key = "normalizers" in stage ? "normalizers" : "pretokenizers";
      return { ...stage, [key]: /** @type {Stage[]} */ (stage[key]).map(asInPython) };
    }
    case "Lowercase":
      return { type: "Sequence", normalizers: [sigma, stage] };
    case "BertNormalizer": {
      const han = stage.handle_chinese_chars ? [replace(RARE_HAN, " $& ")] : [];
      return {
        type: "Sequence",
        normalizers: [...han, ...(stage.lowercase ? [sigma] : []), stage],
      };
    }
    case "Whitespace":
      return keep(`[${WORD}]+|[^${WORD}\\s]+`);
    case "Digits":
      return keep(`\\P{N}+|\\p{N}${stage.individual_digits ? "" : "+"}`);
    case "ByteLevel":
      if (stage.use_regex === false || stage.add_prefix_space) return stage;
      return {
        type: "Sequence",
        pretokenizers: [keep(BYTE_LEVEL), { ...stage, use_regex: false }],
      };
    default:
      return stage;
  }
}
