// The files of an artifact, as docs/artifact.md specifies them.

export interface Index {
  format: string;
  version: number;
  compiler: string;
  architecture: string;
  precision: string;
  stages: Stage[];
  recipe: Recipe | null;
  cannot_paint?: string;
}

export interface Stage {
  name: string;
  internal?: boolean;
  pack: string;
  pack_sha256?: string;
  first_shards?: number;
  adapters?: Record<string, AdapterFile>;
  sizes: StageSize[];
}

export interface AdapterFile {
  file: string;
  sha256: string;
  bytes: number;
}

export interface AdapterUpdates {
  shader: string;
  shards: Shard[];
  updates: {
    weight: string;
    weight_bytes: number;
    offset: number;
    bytes: number;
    workgroups: [number, number, number];
  }[];
}

export interface StageSize {
  picture: [number, number] | null;
  guided?: boolean;
  inputs: Port[];
  outputs: Port[];
  variants: Variant[];
}

export interface Port {
  name: string;
  shape: number[];
  optional?: boolean;
  length?: string;
  ids_below?: number;
  preset?: number[];
}

export interface Variant {
  name: string;
  tuned_for: "hardware" | "software";
  needs: { features: string[]; subgroup_size: number | null; limits: Record<string, number> };
  plan: string;
  plan_sha256?: string;
  memory?: number;
  streamed_memory?: number;
  former_names?: string[];
  may_overflow?: boolean;
  trial?: Trial;
}

export interface Trial {
  shader: string;
  bundles?: Bundle[];
  workgroups: [number, number, number];
  buffers: TrialBuffer[];
  expected: number;
}

export interface TrialBuffer {
  bytes: number;
  fill: number;
}

export interface Manifest {
  schema: string;
  version: number;
  shards: Shard[];
  tensors: Record<string, PackedTensor>;
  blanks?: Record<string, number>;
  tables?: Record<string, { row_bytes: number; shard_rows: number; shards: Shard[] }>;
}

export interface Shard {
  file: string | null;
  bytes: number;
  sha256: string | null;
}

export interface PackedTensor {
  encoding: string;
  data: { shard: number; offset: number; bytes: number };
  part_of?: { weight: string; offset: number };
}

export interface Plan {
  buffers: number[];
  pipelines: string[];
  bundles?: Bundle[];
  enable?: string[];
  inputs: Record<string, Region>;
  outputs: Record<string, Region>;
  derived?: { weight: string; bytes: number; dispatch: Dispatch }[];
  setup: Dispatch[];
  step: Dispatch[];
  runs?: { start: number; end: number; weights: string[] }[];
  sampler: (Record<SamplerRegion, Region> & { update: Dispatch[] }) | null;
}

export interface Bundle {
  file: string;
  sha256: string;
}

type SamplerRegion = "coefficients" | "state" | "noise" | "history" | "edit" | "fault";

export interface Dispatch {
  /** No file has it. In a plan that streams, it writes the weights of the run that starts here. */
  feed?: (signal: AbortSignal) => Promise<void>;
  label: string;
  gate?: string;
  pipeline: number;
  workgroups: [number, number, number];
  flops?: number;
  effort?: number;
  bindings: Region[];
  numbers?: number[];
}

export interface Region {
  buffer?: number;
  weight?: string;
  offset: number;
  bytes: number;
}

export interface Recipe {
  sizes: [number, number][];
  controls: Record<string, Control>;
  tokenizers: Record<string, Tokenizer>;
  prompt_syntax?: "plain" | "a1111" | "comfy";
  sampling: Sampling | null;
  actions: (Action & { when?: string[]; unless?: string[] })[];
  picture: string;
  tiles?: Tiles;
}

export interface Tiles {
  stage: string;
  input: string;
  output: string;
  outside: string;
  scale: number;
  margin: [number, number];
  multiple: number;
}

export interface Control {
  kind: "text" | "number" | "picture" | "mask" | "references" | "hints" | "adapters" | "hires";
  required?: boolean;
  needs?: string;
  /** Only a number has these two. */
  default?: number | string;
  default_with?: Record<string, number>;
  /** Only references have these three. */
  most?: number;
  multiple?: number;
  sizes?: number[][];
  /** Only hints have this. */
  count?: number;
  /** Only adapters have these. */
  names?: string[];
  /** Only a picture has this. */
  channels?: number;
}

export interface Sampling {
  default_sampler: string;
  default_steps: number;
  guides: boolean;
  guidance_offset?: number;
  process: Diffusion | Flow;
}

export interface Diffusion {
  kind: "diffusion";
  prediction: "epsilon" | "v_prediction" | "sample";
  alphas_cumprod: number[];
  samplers: Record<string, Schedule | string>;
}

export interface Flow {
  kind: "flow";
  training_steps: number;
  shift: number;
  shifts?: { size: number[]; base: number; per_step: number }[];
  last?: number;
  takes_sigma?: boolean;
  is_reversed?: boolean;
}

export type Action =
  | Tokenize
  | Reference
  | { do: "hint"; index: number; into: string }
  | { do: "weigh"; of: string; ids: string; empty: string; into: string }
  | { do: "number"; control: string; into: string }
  | { do: "pixels"; control: string; hidden_by?: string; into: string }
  | { do: "mask"; control: string; like: PortOf; into: string }
  | { do: "noise"; like: PortOf; into: string }
  | { do: "zeros"; like: string; into: string }
  | { do: "join"; parts: string[]; axis: number; into: string }
  | { do: "slice"; of: string; axis: number; start: number; length: number; into: string }
  | { do: "chain"; of: string; into: string }
  | { do: "affine"; of: string; divisor: number[]; shift: number[]; into: string }
  | Run
  | { do: "start"; noise: string; original?: string; into: string }
  | Sample;

export interface Reference {
  do: "reference";
  index: number;
  into: string;
}

export interface Tokenize {
  do: "tokenize";
  control?: string;
  tokenizer: string;
  frame: Frame;
  into: string;
}

export interface Frame {
  before: number[];
  after: number[];
  pad: number;
  length: number;
  overflow: { kind: "cut" } | { kind: "rows"; max_tokens: number };
  template?: string[];
}

export interface PortOf {
  stage: string;
  port: string;
}

export interface Run {
  do: "run";
  stage: string;
  inputs: Record<string, string>;
  outputs: Record<string, string>;
  each_row?: boolean;
}

export interface Sample {
  do: "sample";
  stage: string;
  ports: { state: string; time: string; prediction: string };
  inputs: Record<string, string>;
  state: string;
  extra?: string;
  edit?: string;
  scales?: string[];
  preview: Preview;
  into: string;
}

export interface Preview {
  pixels_per_element: number;
  channels_last?: boolean;
  colours?: number[][];
  stage?: string;
}

export interface Schedule {
  spacing: "leading" | "trailing" | "linspace";
  steps_offset: number;
  zero_snr: boolean;
  clip: number | null;
  variance: string;
  set_alpha_to_one: boolean;
  skip_prk_steps: boolean;
  inpaints_without_prk?: boolean;
  sigmas: "trained" | "karras" | "exponential" | "beta";
  /** No file has it. The extras add it for `beta`, whose arithmetic diffc.js itself lacks. */
  quantile?: (share: number) => number;
  sigma_min: number | null;
  sigma_max: number | null;
  ends_at_zero: boolean;
  solver: Record<SolverSetting, boolean> & { third_order?: boolean; bh1?: boolean; uncorrected?: number[] };
  original_steps: number;
  timestep_scaling: number;
}

type SolverSetting =
  "second_order" | "heun" | "stochastic" | "lower_order_final" | "euler_at_final" | "rounds_timesteps";

export interface Tokenizer {
  kind: "word_bpe" | "byte_bpe" | "unigram";
  file: string;
  sha256: string;
  added: { text: string; id: number; normalized: boolean; vectors?: number }[];
}
