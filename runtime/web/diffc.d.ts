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
  /** The pictures to load the stages for, in place of the default one. */
  prepare?: Preparation | Preparation[];
  /** The most device memory to hold, in bytes. A model that cannot keep to it is refused before any shard is fetched. Default: a guess from the device. */
  maxMemory?: number;
  /** Makes every request, in place of the global `fetch`. It should pass the `init` on. */
  fetch?: Fetch;
  /** The folder that has the shards, at the same paths as in the artifact. Default: the artifact's own. */
  weights?: string | URL;
  /** The app's own `GPUDevice`, to run on in place of a new one. It is faster with the features `shader-f16` and `subgroups`. The model never destroys it. */
  device?: Device;
}

export type Fetch = (url: string, init: RequestInit) => Promise<Response>;

/** `GPUDevice` and `GPUTexture`, in a project that has WebGPU's types. These declarations do not need them. */
export type Device = Instance<"GPUDevice">;
export type Texture = Instance<"GPUTexture">;
type Instance<Name extends string> =
  typeof globalThis extends Record<Name, { prototype: infer T }> ? T : unknown;

/** What decides which stages and shaders a picture needs. What is not set is the artifact's default. */
export interface Preparation {
  size?: Size;
  guidance?: number;
  /** Whether it starts from an image. */
  image?: boolean;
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
  /** What the brackets in both prompts mean. Under `a1111` and `comfy` they give weights, as in `(a cat:1.4)`. */
  promptSyntax?: PromptSyntax;
  /** The noise is that of `torch.Generator().manual_seed(seed)`. Default: 0. */
  seed?: number | bigint;
  steps?: number;
  /** At 1 or less there is no guidance, and half the work. */
  guidance?: number;
  /** One of {@link Info.samplers}. Case, spaces and hyphens do not matter. */
  sampler?: string;
  /** Which timesteps to visit. A model for one to four steps, such as a Turbo, needs `trailing`. */
  spacing?: "leading" | "trailing" | "linspace";
  /** How to space the levels of noise, for a sampler whose scheduler in diffusers can. `trained` follows the timesteps. */
  sigmas?: "karras" | "exponential" | "beta" | "trained";
  /** One of {@link Info.sizes}. Default: the image's own if that is one, else the first. */
  size?: Size;
  /** A picture to start from, or to take through an autoencoder. One of another size is stretched. An upscaler takes any size. */
  image?: ImageBitmapSource;
  /** White where `image` is to be repainted. It may also be a copy of `image` with that part erased to transparency. */
  mask?: ImageBitmapSource;
  /**
   * A picture to edit or draw on, or several, up to {@link Info.references}. Each is scaled and cropped to the nearest
   * shape among the model's sizes. Unless a `size` is set, the first one gives it.
   */
  reference?: ImageBitmapSource | ImageBitmapSource[];
  /** The same as `reference`. */
  references?: ImageBitmapSource[];
  /** The share of the steps that an edit takes. Default: 0.8, or 1 with a mask. */
  strength?: number;
  /**
   * What the model's ControlNets steer by: one hint for each, in order, or `null` for one that is to have no effect.
   * Unless a `size` is set, the first one gives it, if the model has that size.
   */
  control?: Hint | (Hint | null)[];
  /** A weight for any of {@link Info.adapters}, by name. 1 is the LoRA as it was trained. */
  adapters?: Record<string, number>;
  /** A second pass, which enlarges the picture to another of {@link Info.sizes} and repaints its detail. */
  hires?: Hires;
  onStep?: (step: Step) => void;
  /** Takes the warnings about these settings, such as that a prompt is cut. Default: they go to `console.warn`. */
  onWarning?: (warning: { setting: string; message: string }) => void;
}

/** A picture such as edges, a depth map or a pose. One of another size is stretched. */
export type Hint =
  | ImageBitmapSource
  | {
      image: ImageBitmapSource;
      /** How hard it steers. Default: 1. */
      scale?: number;
      /** The share of the steps after which it starts, and that at which it ends. Default: 0 and 1. */
      start?: number;
      end?: number;
    };

export interface Hires {
  size: Size;
  /** The share of its steps that the pass takes. Default: 0.5. */
  strength?: number;
  /** The steps of its whole schedule. Default: those of the first pass. */
  steps?: number;
}

export type PromptSyntax = "plain" | "a1111" | "comfy";

export interface Step {
  /** From 1 to `steps`. An upscaler counts its tiles. It starts at 1 again for a second pass, and if a value is too large for f16, and the picture is painted in a wider variant. */
  step: number;
  steps: number;
  /** Where the picture is heading. It has one pixel for each latent, unless the model was compiled with a decoder for previews. */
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
  /**
   * In bytes of device memory, at the default settings. The stages of a `picture` take that much together, and the
   * model can run within the `least` by loading one at a time and streaming its weights. Its `budget` is {@link LoadOptions.maxMemory}, or the guess.
   */
  memory: { picture: number; least: number; budget: number };
  /** The rest are empty or false for a model that cannot paint. The first size and sampler are the defaults. */
  sizes: Size[];
  /** A model that does not sample, such as an autoencoder, has no samplers and 0 steps. */
  samplers: string[];
  steps: number;
  /** The default, for a model that takes text. */
  guidance?: number;
  /** The defaults, where the artifact was compiled with them. */
  prompt?: string;
  negative?: string;
  /** The default, for a model that can weigh a prompt's words. */
  promptSyntax?: PromptSyntax;
  /** How many pictures it takes as a `reference`. */
  references: number;
  /** Whether it takes an `image` and a `mask`, and whether it must have both. */
  edits: boolean;
  needsMask: boolean;
  /** Whether it must have an `image`, as an inpainting model and an autoencoder must. */
  needsImage: boolean;
  /** For a model that has adapters: the bytes that each downloads when it is first chosen, by its name. */
  adapters?: Record<string, number>;
  /** For a model that has ControlNets: how many, and the bytes that they download for the first hint. */
  controlNets?: { count: number; bytes: number };
  /** Whether it can make a second pass. */
  hires?: boolean;
  /** For an upscaler: how many times larger it makes a side. Its one size is that of a tile. */
  upscale?: number;
}

/** Calls run one after another. After a lost device, the next call opens a new one, unless the device is an app's. */
export interface Model {
  readonly info: Info;
  generate(settings?: Settings): Promise<ImageData>;
  /** Paints into a new `rgba8unorm` texture of {@link LoadOptions.device}, which the caller then owns. */
  generateTexture(settings?: Settings): Promise<Texture>;
  /** Runs one stage once. */
  run(stage: string, inputs: Record<string, Input>, control?: Control): Promise<Record<string, Float32Array>>;
  /** Frees a stage's device memory, until it is next needed. */
  unload(stage: string): Promise<void>;
  /** Ends every call, and frees the device, or only its own buffers on an app's device. */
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
  /** The setting to change or to give, by its name in {@link Settings} or {@link LoadOptions}. Those of a second pass are as in `hires.steps`. */
  readonly setting?: string;
  /** The stage that could not be found, loaded or run. */
  readonly stage?: string;
  /** The input, output or weight that is at fault. */
  readonly tensor?: string;
  /** The most that is allowed: tokens, steps, an id, a format's version, bytes of memory, or the value of a device's limit. */
  readonly limit?: number;
  /** How much the call needed, in the same unit. For `out-of-memory`, it is the bytes that the stage takes. */
  readonly needed?: number;
}
