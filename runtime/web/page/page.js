// The page: the controls that a model supports, and one picture at a time.

/** @import { Model, Settings, Size } from "../diffc.js" */
import { DiffcError, load } from "../diffc.js";
import { Editor } from "./editor.js";
import { drawing, element } from "./elements.js";

const problem = element("problem", HTMLElement);
const status = element("status", HTMLElement);
const progress = element("progress", HTMLProgressElement);
const picture = element("picture", HTMLCanvasElement);
const sizeChoice = element("size", HTMLSelectElement);
const samplerChoice = element("sampler", HTMLSelectElement);
const paintButton = element("paint", HTMLButtonElement);
const cancelButton = element("cancel", HTMLButtonElement);
const saveButton = element("save", HTMLButtonElement);
const negativeField = element("negative", HTMLInputElement);
const seedField = element("seed", HTMLInputElement);
const stepsField = element("steps", HTMLInputElement);
const guidanceField = element("guidance", HTMLInputElement);
const promptField = element("prompt", HTMLTextAreaElement);

/** @param {number} bytes */
function spellBytes(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.ceil(bytes / 1e3)} kB`;
}

/** @param {number} milliseconds */
const spellTime = (milliseconds) => `${(milliseconds / 1e3).toFixed(milliseconds < 1e3 ? 2 : 1)} s`;

/** @param {unknown} error */
function showProblem(error) {
  problem.textContent = error instanceof Error ? error.message : String(error);
  problem.dataset.code = error instanceof DiffcError ? error.code : "";
  problem.hidden = false;
  problem.scrollIntoView({ block: "nearest" });
}

/** @param {string} text @param {number} [share] Unknown if it is not given. */
function report(text, share) {
  if (status.textContent !== text) status.textContent = text;
  if (share === undefined) progress.removeAttribute("value");
  else progress.value = share;
}

/** A preview is stretched to the picture's size. @param {Size} size @param {ImageData} [pixels] */
function show({ width, height }, pixels) {
  Object.assign(picture, { width, height }).classList.toggle("tiny", width < 128);
  if (!pixels) return;
  const source = new OffscreenCanvas(pixels.width, pixels.height);
  drawing(source).putImageData(pixels, 0, 0);
  drawing(picture).drawImage(source, 0, 0, width, height);
}

/** @param {Model} model @param {Settings & { size: Size, signal: AbortSignal }} settings */
async function paintOne(model, settings) {
  const start = performance.now();
  /** When each step ended. @type {number[]} */
  const ends = [];
  report("Starting…");
  const pixels = await model.generate({
    ...settings,
    onProgress: ({ loaded, total }) =>
      loaded < total
        ? report(`Loading the model: ${spellBytes(loaded)} of ${spellBytes(total)}`, loaded / total)
        : report("Preparing the GPU…"),
    onStep: ({ step, steps, preview }) => {
      // After an overflow, the steps start again.
      if (step === 1) ends.length = 0;
      ends.push(performance.now());
      show(settings.size, preview);
      report(step < steps ? `Step ${step} of ${steps}` : "Finishing…", step / steps);
    },
  });
  show(settings.size, pixels);
  const pace =
    ends.length > 1 ? `, at ${spellTime((ends[ends.length - 1] - ends[0]) / (ends.length - 1))} a step` : "";
  const heading = settings.seed === undefined ? "Painted" : `Seed ${settings.seed}: painted`;
  report(`${heading} in ${spellTime(performance.now() - start)}${pace}.`, 1);
  picture.ariaLabel = settings.prompt || "The picture";
  saveButton.onclick = () =>
    Object.assign(document.createElement("a"), {
      href: picture.toDataURL(),
      download: settings.seed === undefined ? "picture.png" : `picture-${settings.seed}.png`,
    }).click();
  saveButton.hidden = false;
}

/** @param {Model} model */
function offer(model) {
  const { architecture, adapter, stages, download, sizes, samplers, steps, guidance } = model.info;
  const { edits, needsImage, needsMask, memory, prompt = "", negative = "" } = model.info;
  element("about", HTMLElement).textContent = `${architecture}, compiled by diffc, on ${adapter}`;
  if (!sizes.length)
    throw new Error(
      `This model does not paint by itself. A program can run its stages: ${Object.keys(stages).join(", ")}.`,
    );
  const takesText = guidance !== undefined;
  const abilities = {
    text: takesText,
    steps: steps > 0,
    image: edits || needsImage,
    edits,
    sizes: sizes.length > 1,
  };
  for (const [need, isMet] of Object.entries(abilities)) {
    for (const control of isMet ? [] : document.querySelectorAll(`[data-needs=${need}]`))
      control.toggleAttribute("hidden", true);
  }
  sizeChoice.append(...sizes.map(({ width, height }) => new Option(`${width} × ${height}`)));
  samplerChoice.append(...samplers.map((name) => new Option(name)));
  [stepsField.value, guidanceField.value] = [`${steps}`, `${guidance ?? 1}`];
  [promptField.value, negativeField.value] = [prompt, negative];
  // A form is not submitted while a hidden field is out of range, unless that field is disabled.
  stepsField.disabled = !steps;
  element("edit", HTMLDetailsElement).open = needsImage;
  const forEdits = download.edit ? ` Starting from a picture adds ${spellBytes(download.edit)}.` : "";
  const held = Math.max(memory.least, Math.min(memory.picture, memory.budget));
  const warning = memory.least > memory.budget ? " That may be more than this device has." : "";
  element("download", HTMLElement).textContent =
    `The first picture downloads ${spellBytes(download.picture)}, which your browser keeps for next time.${forEdits} Painting takes up to ${spellBytes(held)} of GPU memory.${warning}`;

  const size = () => sizes[sizeChoice.selectedIndex];
  const editor = new Editor(size, showProblem);
  sizeChoice.onchange = () => editor.reset();
  show(size());

  /** @type {AbortController | undefined} */
  let running;
  cancelButton.onclick = () => {
    running?.abort();
    paintButton.focus();
  };
  element("form", HTMLFormElement).onsubmit = async (event) => {
    event.preventDefault();
    if (running) return;
    running = new AbortController();
    const { signal } = running;
    const text = takesText
      ? {
          prompt: promptField.value,
          // An empty field is no negative prompt at all, unless it has to override the model's own.
          negative: negativeField.value || negative ? negativeField.value : undefined,
          guidance: guidanceField.valueAsNumber,
        }
      : {};
    const seed = seedField.value ? seedField.valueAsNumber : Math.floor(Math.random() * 1e6);
    const sampling = steps ? { seed, steps: stepsField.valueAsNumber, sampler: samplerChoice.value } : {};
    const edit = editor.settings(needsMask);
    [problem.hidden, saveButton.hidden, cancelButton.hidden, paintButton.ariaDisabled] = [
      true,
      true,
      false,
      "true",
    ];
    try {
      await paintOne(model, {
        ...text,
        ...sampling,
        ...(edits ? edit : { image: edit.image }),
        size: size(),
        signal,
      });
    } catch (error) {
      report(signal.aborted ? "Cancelled." : "Nothing was painted.", 0);
      if (!signal.aborted) showProblem(error);
    }
    [running, cancelButton.hidden, paintButton.ariaDisabled] = [undefined, true, "false"];
  };
  document.querySelector("main")?.removeAttribute("hidden");
}

load(new URL("./", location.href), { stages: [] }).then(offer).catch(showProblem);
