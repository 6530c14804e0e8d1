/**
 * Opens the artifact in the folder at `url`, checks that the device can run it, and loads its stages.
 * Like every call, it rejects with a {@link DiffcError}, or with the reason of its `signal`.
 */
export function load(url: string | URL, options?: LoadOptions): Promise<Model>;

export interface Control {
  /** Cancels the call. A model stays usable. */
  signal?: AbortSignal;
  /** Reports on the weights that the call loads. That of `load` also serves later calls that give none. */
  onProgress?: (progress: Progress) => void;
}

export interface LoadOptions extends Control {
  /** The stages to load now; others load when needed. Default: those that the default picture needs, or all for a model that does not sample. */
  stages?: string[];
  /** Whether shards and the verdicts of trials are kept in the Cache API, under the name `diffc-shards`. Default: true. */
  cache?: boolean;
  /** Runs this variant of the shaders in place of the one that suits the adapter. Their names vary by artifact. A stage that lacks it runs its best of the same kind. */
  variant?: string;
}

/** In bytes, whether they come from the network or the cache. */
export interface Progress {
  loaded: number;
  total: number;
}

export interface Size {
  width: number;
  height: number;
}

/** What is not set is the artifact's default. */
export interface Settings extends Control {
  prompt?: string;
  negative?: string;
  /** The noise is that of `torch.Generator().manual_seed(seed)`. Default: 0. */
  seed?: number | bigint;
  steps?: number;
  /** At 1 or less there is no guidance, and half the work. */
  guidance?: number;
  /** One of {@link Info.samplers}. Case, spaces and hyphens do not matter. */
  sampler?: string;
  /** One of {@link Info.sizes}. Default: the image's own if that is one, else the first. */
  size?: Size;
  /** A picture to start from, or to take through an autoencoder. One of another size is stretched. */
  image?: ImageBitmapSource;
  /** White where `image` is to be repainted. Give an opaque one, since a browser may read transparent pixels as black. */
  mask?: ImageBitmapSource;
  /** The share of the steps that an edit takes. Default: 0.8, or 1 with a mask. */
  strength?: number;
  onStep?: (step: Step) => void;
}

export interface Step {
  /** From 1 to `steps`. It starts at 1 again if a value is too large for f16, and the picture is painted in a wider variant. */
  step: number;
  steps: number;
  /** A rough look at where the picture is heading, with one pixel for each latent. */
  preview: ImageData;
}

/** Row-major values. They need a shape only where several of the artifact's sizes would fit them. */
export type Input = Values | { data: Values; shape: number[] };
export type Values = ArrayLike<number> | ArrayLike<bigint> | number;

/** What a model offers. */
export interface Info {
  architecture: string;
  adapter: string;
  /** The bytes of each stage's shards. */
  stages: Record<string, number>;
  /** The bytes of the shards that a picture needs at the default settings, and those that an `image` adds. */
  download: { picture: number; edit: number };
  /** The rest are empty or false for a model that cannot paint. The first size and sampler are the defaults. */
  sizes: Size[];
  /** A model that does not sample, such as an autoencoder, has no samplers and 0 steps. */
  samplers: string[];
  steps: number;
  /** The default, for a model that takes text. */
  guidance?: number;
  /** Whether it takes an `image` and a `mask`, and whether it must have both. */
  edits: boolean;
  needsMask: boolean;
  /** Whether it must have an `image`, as an inpainting model and an autoencoder must. */
  needsImage: boolean;
}

/** Calls run one after another. After a lost device, the next call opens a new one. */
export interface Model {
  readonly info: Info;
  generate(settings?: Settings): Promise<ImageData>;
  /** Runs one stage once. */
  run(stage: string, inputs: Record<string, Input>, control?: Control): Promise<Record<string, Float32Array>>;
  /** Frees a stage's device memory, until it is next needed. */
  unload(stage: string): Promise<void>;
  /** Ends every call, and frees the device. */
  dispose(): void;
}

export type ErrorCode =
  | "insecure-origin"
  | "no-webgpu"
  | "unsupported-device"
  | "not-an-artifact"
  | "newer-format"
  | "no-weights"
  | "download"
  | "damaged"
  | "request"
  | "out-of-memory"
  | "device-lost"
  | "not-finite"
  | "disposed";

/** Its message is in plain words, and its `code` and fields are for programs. A field is undefined where it does not apply. */
export class DiffcError extends Error {
  constructor(code: ErrorCode, message: string);
  readonly code: ErrorCode;
  /** The setting to change or to give, by its name in {@link Settings} or {@link LoadOptions}. */
  readonly setting?: string;
  /** The stage that could not be found, loaded or run. */
  readonly stage?: string;
  /** The input, output or weight that is at fault. */
  readonly tensor?: string;
  /** The most that is allowed: tokens, steps, an id, a format's version, or the value of a device's limit. */
  readonly limit?: number;
  /** How much the call needed, in the same unit. For `out-of-memory`, it is about the bytes that the stage takes. */
  readonly needed?: number;
}
