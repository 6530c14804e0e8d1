// Warnings for the console. Most pictures have none, so their words are among the extras.

/** @param {number} timestep */
export function warnOfLateStart(timestep) {
  console.warn(
    `The steps start at timestep ${timestep}. A model for few steps needs the spacing "trailing".`,
  );
}

/** @param {string} stage @param {{ name: string }} narrow @param {{ name: string }} wide */
export function warnOfOverflow(stage, narrow, wide) {
  console.warn(
    `diffc: The ${stage} gave a value that is not finite in the variant "${narrow.name}", which uses f16, so it runs again in "${wide.name}".`,
  );
}
