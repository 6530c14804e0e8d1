// Which variants of a stage may run, before any trial.

/** @import { Index, Stage, StageSize, Variant } from "./format.js" */
/** @import { Gpu } from "./gpu.js" */
import { stageField } from "./artifact.js";
import { fail, refuse } from "./errors.js";

/** @param {Variant} variant */
const isWide = (variant) => !variant.may_overflow;

/** The variants for a kind of adapter, with those that are tuned for it first. @param {StageSize} size @param {string} kind */
function variantsForKind({ variants }, kind) {
  const tuned = variants.filter((variant) => variant.tuned_for === kind);
  // A CPU's schedules would leave a GPU idle, however little memory they take.
  return kind === "hardware"
    ? tuned
    : [...tuned, ...variants.filter((variant) => variant.tuned_for !== kind)];
}

/**
 * The variant of this name. A size that lacks it has the variants that stand in for another stage's.
 * @param {Index} index @param {Stage} stage @param {StageSize} size @param {string} name
 */
function variantsForName(index, stage, size, name) {
  /** @param {Variant[]} variants */
  const named = (variants) =>
    variants.find((variant) => variant.name === name) ??
    variants.find((variant) => variant.former_names?.includes(name));
  const own = named(size.variants);
  if (own) return [own];

  const all = index.stages.flatMap((stage) => stage.sizes).flatMap((size) => size.variants);
  const asked = named(all);
  if (!asked) {
    const names = [...new Set(all.map((variant) => variant.name))].join(", ");
    refuse(`The model has no variant "${name}". It has: ${names}.`, {
      setting: "variant",
      ...stageField(stage),
    });
  }
  const variants = variantsForKind(size, asked.tuned_for);
  // A caller who asks for a variant that cannot overflow does not want one that can.
  return isWide(asked) && variants.some(isWide) ? variants.filter(isWide) : variants;
}

/** The variants that the device can run, best first: at least one. @param {Gpu} gpu @param {Index} index @param {Stage} stage @param {StageSize} size */
export function runnableVariants(gpu, index, stage, size) {
  const variants = gpu.variant
    ? variantsForName(index, stage, size, gpu.variant)
    : variantsForKind(size, gpu.kind);
  const met = variants.filter((variant) => !gpu.unmet(variant));
  if (!met.length) {
    const lastResort = variants.at(-1);
    const { words = "a software adapter", limit, needed } = (lastResort && gpu.unmet(lastResort)) ?? {};
    const message = `This GPU (${gpu.description}) cannot run the model, which needs ${words}.`;
    fail("unsupported-device", message, { ...stageField(stage), limit, needed });
  }
  return met;
}

/** The variants that the device can run and that cannot overflow, whichever one was asked for. @param {Gpu} gpu @param {StageSize} size */
export function wideVariants(gpu, size) {
  return variantsForKind(size, gpu.kind).filter((variant) => isWide(variant) && !gpu.unmet(variant));
}
