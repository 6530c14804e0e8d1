// The files of an artifact, as docs/artifact.md specifies them.

export interface Index {
  format: string;
  version: number;
  architecture: string;
  stages: Stage[];
  sampling: Sampling | null;
  cannot_paint?: string;
}

export interface Stage {
  name: string;
  pack: string;
  sizes: StageSize[];
}

export interface StageSize {
  picture: [number, number] | null;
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
}

export interface Manifest {
  schema: string;
  version: number;
  shards: { file: string | null; bytes: number; sha256: string | null }[];
  tensors: Record<string, PackedTensor>;
}

export interface PackedTensor {
  encoding: string;
  data: { shard: number; offset: number; bytes: number };
  part_of?: { weight: string; offset: number };
}

export interface Plan {
  buffers: number[];
  pipelines: string[];
  enable?: string[];
  inputs: Record<string, Region>;
  outputs: Record<string, Region>;
  derived?: { weight: string; bytes: number; dispatch: Dispatch }[];
  setup: Dispatch[];
  step: Dispatch[];
  sampler: (Record<SamplerRegion, Region> & { update: Dispatch[] }) | null;
}

type SamplerRegion = "coefficients" | "state" | "noise" | "history" | "edit" | "fault";

export interface Dispatch {
  label: string;
  pipeline: number;
  workgroups: [number, number, number];
  flops?: number;
  bindings: Region[];
  numbers?: number[];
}

export interface Region {
  buffer?: number;
  weight?: string;
  offset: number;
  bytes: number;
}

export interface Sampling {
  default_sampler: string;
  default_steps: number;
  prediction: "epsilon" | "v_prediction" | "sample";
  alphas_cumprod: number[];
  samplers: Record<string, Schedule | string>;
  text: Text | null;
  latents: { scale: number[]; shift: number[]; inpaints: boolean } | null;
}

export interface Schedule {
  spacing: "leading" | "trailing" | "linspace";
  steps_offset: number;
  zero_snr: boolean;
  clip: number | null;
  variance: string;
  set_alpha_to_one: boolean;
  skip_prk_steps: boolean;
  sigmas: "trained" | "karras" | "exponential";
  sigma_min: number | null;
  sigma_max: number | null;
  ends_at_zero: boolean;
  solver: Record<SolverSetting, boolean>;
  original_steps: number;
  timestep_scaling: number;
}

type SolverSetting =
  "second_order" | "heun" | "stochastic" | "lower_order_final" | "euler_at_final" | "rounds_timesteps";

export interface Text {
  encoders: { stage: string; tokenizer: Tokenizer }[];
  chunk: number;
  max_tokens: number;
  default_guidance: number;
  zero_negative: boolean;
}

export interface Tokenizer {
  file: string;
  sha256: string;
  start: number;
  end: number;
  pad: number;
  added: { text: string; id: number; normalized: boolean }[];
}
