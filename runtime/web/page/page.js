// The page: it opens the model, and joins the form, the address and the gallery to it.

/** @import { Model, Settings, Size } from "../diffc.js" */
/** @import { Index, Recipe } from "../src/format.js" */
/** @import { Painted } from "./store.js" */
import { DiffcError, load } from "../diffc.js";
import { addressOf, readAddress, writeAddress } from "./address.js";
import { describeCost, readJson } from "./cost.js";
import { hideProblem, report, reportProgress, showPicture, showProblem } from "./easel.js";
import { element, say } from "./elements.js";
import { Form } from "./form.js";
import { Gallery, linkTo } from "./gallery.js";
import { watchedFetch } from "./network.js";
import { encodePng } from "./png.js";
import { recordOf } from "./record.js";
import { explainRefusal, spellBytes, spellTime } from "./words.js";

/** After so many seconds without a byte the page says so, and after so many it gives up. */
const SLOW_SECONDS = 3;
const DEAD_SECONDS = 15;
/** The second click of a double click comes within this time. */
const DOUBLE_CLICK_MS = 1000;

const paintButton = element("paint", HTMLButtonElement);
const cancelButton = element("cancel", HTMLButtonElement);
const notice = element("notice", HTMLElement);

/** Ends the loading of the model, or else the picture that is being painted. @type {AbortController | undefined} */
let running;

/** @param {number} seconds */
function onSilence(seconds) {
  if (seconds >= DEAD_SECONDS) running?.abort(new DiffcError("download", "The server stopped answering."));
  else if (seconds >= SLOW_SECONDS && running) reportProgress("Waiting for the server…");
}

/** Paints, with previews on the easel. It gives the picture, and a sentence on how long that took. @param {Model} model @param {Settings} settings @param {Size} size */
async function paintWithProgress(model, settings, size) {
  const start = performance.now();
  const unit = model.info.upscale ? "Tile" : "Step";
  /** When each step ended. @type {number[]} */
  const ends = [];
  reportProgress("Starting…");
  const pixels = await model.generate({
    ...settings,
    onProgress: ({ loaded, total }) =>
      loaded < total
        ? reportProgress(`Loading the model: ${spellBytes(loaded)} of ${spellBytes(total)}`, loaded / total)
        : reportProgress("Preparing the GPU…"),
    onStep: ({ step, steps, preview }) => {
      // The steps start again for a second pass, and after an overflow.
      if (step === 1) ends.length = 0;
      ends.push(performance.now());
      showPicture(model.info.upscale ? preview : size, preview, "The picture as it forms");
      reportProgress(step < steps ? `${unit} ${step} of ${steps}` : "Finishing…", step / steps);
    },
  });
  const each = (ends[ends.length - 1] - ends[0]) / (ends.length - 1);
  const pace = ends.length > 1 ? `, at ${spellTime(each)} a ${unit.toLowerCase()}` : "";
  return { pixels, timing: `Painted in ${spellTime(performance.now() - start)}${pace}.` };
}

class Page {
  #model;
  #index;
  #recipe;
  #form;
  #gallery;
  /** Only the last of several estimates is shown. */
  #estimates = 0;

  /** @param {Model} model @param {Index} index @param {Recipe} recipe */
  constructor(model, index, recipe) {
    this.#model = model;
    this.#index = index;
    this.#recipe = recipe;
    this.#form = new Form(recipe, model.info, () => this.#onEdit());
    this.#gallery = new Gallery(
      () => this.#form.size(),
      (painted) => this.#reuse(painted),
    );
  }

  async open() {
    this.#followAddress();
    addEventListener("hashchange", () => this.#followAddress());
    let paintedAt = Number.NEGATIVE_INFINITY;
    this.#form.element.onsubmit = (event) => {
      event.preventDefault();
      paintedAt = event.timeStamp;
      if (!running && this.#form.check()) this.#paint();
    };
    // Painting scrolls the page, so the second click of a double click could land on any button.
    /** @param {MouseEvent} event */
    const swallowRepeat = (event) => {
      if (event.detail < 2 || event.timeStamp - paintedAt > DOUBLE_CLICK_MS) return;
      event.preventDefault();
      event.stopPropagation();
    };
    addEventListener("click", swallowRepeat, { capture: true });
    cancelButton.onclick = () => running?.abort();
    const [hasPictures] = await Promise.all([this.#gallery.open(), this.#showCost()]);
    if (hasPictures) report("This picture is from an earlier visit.");
    element("easel", HTMLElement).append(element("problem", HTMLElement));
    document.querySelector("main")?.removeAttribute("hidden");
  }

  /** @param {string[]} misfits The names of the settings that the form could not take. @param {boolean} lacksPictures */
  #warnOfDifferences(misfits, lacksPictures) {
    const causes = [];
    if (misfits.length) causes.push(`this model cannot take their ${misfits.join(", ")}`);
    if (lacksPictures) causes.push("they also had pictures, which a link cannot hold");
    say(notice, causes.length ? `These settings will paint another picture: ${causes.join(", and ")}.` : "");
  }

  #followAddress() {
    const { values, hadPictures } = readAddress();
    const hasPictures = Object.keys(this.#form.sources().files).length > 0;
    this.#warnOfDifferences(this.#form.fill(values), hadPictures && !hasPictures);
    this.#showCost();
  }

  #onEdit() {
    const hasPictures = Object.keys(this.#form.sources().files).length > 0;
    writeAddress(addressOf(this.#form.values(), hasPictures), false);
    this.#showCost();
  }

  /** @param {Painted} painted */
  async #reuse(painted) {
    await this.#form.fillSources(painted.sources);
    this.#warnOfDifferences(this.#form.fill(painted.values), false);
    this.#onEdit();
    report("The form has this picture's settings.");
    this.#form.element.scrollIntoView({ block: "start" });
  }

  async #showCost() {
    const estimate = ++this.#estimates;
    const settings = this.#form.settings(this.#form.values());
    // A server that fails now is reported when the visitor paints.
    const cost = await describeCost(this.#index, this.#recipe, this.#model.info, settings).catch(() => "");
    if (estimate === this.#estimates) element("download", HTMLElement).textContent = cost;
  }

  /** @param {AbortController | undefined} controller */
  #setRunning(controller) {
    running = controller;
    if (document.activeElement === cancelButton) paintButton.focus({ preventScroll: true });
    cancelButton.hidden = !controller;
    paintButton.ariaDisabled = `${!!controller}`;
  }

  async #paint() {
    const { info } = this.#model;
    const form = this.#form;
    // The visitor may go on editing, so all that the picture depends on is read now.
    const values = form.values();
    if (info.steps) values.seed = `${Number(values.seed ?? Math.floor(Math.random() * 2 ** 32))}`;
    const [settings, sources, { isImageUntouched }] = [form.settings(values), form.sources(), form];
    const size = settings.hires?.size ?? form.size();
    const controller = new AbortController();
    this.#setRunning(controller);
    hideProblem();
    say(notice, "");
    this.#gallery.setBusy(true);
    try {
      const painting = paintWithProgress(this.#model, { ...settings, signal: controller.signal }, size);
      element("easel", HTMLElement).scrollIntoView({ block: "nearest" });
      const { pixels, timing } = await painting;
      const parameters = await recordOf(this.#index, info, settings, pixels, sources.files, isImageUntouched);
      const png = await encodePng(pixels, { Software: this.#index.compiler, parameters });
      const painted = { time: Date.now(), png, values, sources };
      writeAddress(linkTo(painted), true);
      await this.#gallery.add(painted);
      report(timing);
      element("easel", HTMLElement).scrollIntoView({ block: "nearest" });
    } catch (error) {
      await this.#gallery.setBusy(false);
      const isCancelled = controller.signal.reason?.name === "AbortError";
      report(isCancelled ? "Cancelled." : "Nothing was painted.");
      const refusal = explainRefusal(error, values);
      if (!isCancelled && !(refusal && form.blame(...refusal))) showProblem(error, "press Paint");
    }
    this.#setRunning(undefined);
    this.#showCost();
  }
}

async function start() {
  running = new AbortController();
  const options = { stages: [], fetch: watchedFetch(onSilence), signal: running.signal };
  const model = await load(new URL("./", location.href), options);
  running = undefined;
  const { architecture, adapter, stages } = model.info;
  element("about", HTMLElement).textContent = `${architecture}, compiled by diffc, on ${adapter}`;
  /** @type {Index} */
  const index = await readJson("artifact.json");
  if (!index.recipe) {
    const names = Object.keys(stages).join(", ");
    throw new Error(`This model does not paint by itself. A program can run its stages: ${names}.`);
  }
  await new Page(model, index, index.recipe).open();
}

start()
  .catch((error) => showProblem(error, "reload the page"))
  .finally(() => element("opening", HTMLElement).remove());
