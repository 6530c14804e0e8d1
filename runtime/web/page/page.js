// The page: it opens the model, and joins the form, the address and the gallery to it.

/** @import { Model, Settings, Size } from "../diffc.js" */
/** @import { Index, Recipe } from "../src/format.js" */
/** @import { Sources, Values } from "./form.js" */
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
import { artifactHash, recordOf } from "./record.js";
import { explainRefusal, explainWarning, spellBytes, spellTime } from "./words.js";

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

/** Paints, with previews on the easel. It gives the picture, and sentences on how long that took and on any setting that was in vain. @param {Model} model @param {Settings} settings @param {Size} size */
async function paintWithProgress(model, settings, size) {
  const start = performance.now();
  const unit = model.info.upscale ? "Tile" : "Step";
  /** When each step ended. @type {number[]} */
  const ends = [];
  /** @type {string[]} */
  const warnings = [];
  reportProgress("Starting…");
  const pixels = await model.generate({
    ...settings,
    onWarning: (warning) => warnings.push(explainWarning(warning)),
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
  const timing = `Painted in ${spellTime(performance.now() - start)}${pace}.`;
  return { pixels, summary: [timing, ...warnings].filter(Boolean).join(" ") };
}

class Page {
  #model;
  #index;
  #recipe;
  #hash;
  #form;
  #gallery;
  /** Only the last of several estimates is shown. */
  #estimates = 0;
  /** While the page itself changes the form, that is no edit. */
  #isFilling = false;

  /** @param {Model} model @param {Index} index @param {Recipe} recipe @param {string} hash */
  constructor(model, index, recipe, hash) {
    this.#model = model;
    this.#index = index;
    this.#recipe = recipe;
    this.#hash = hash;
    this.#form = new Form(recipe, model.info, () => this.#onEdit());
    this.#gallery = new Gallery(
      () => this.#form.size(),
      (painted) => this.#reuse(painted),
    );
  }

  async open() {
    if (await this.#gallery.open()) report("This picture is from an earlier visit.");
    await this.#followAddress();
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
    element("easel", HTMLElement).append(element("problem", HTMLElement));
    document.querySelector("main")?.removeAttribute("hidden");
  }

  /**
   * Fills the form, and says why that will not paint the picture that the settings came from.
   * @param {Values} values @param {Sources | undefined} sources Without them, the form keeps its pictures.
   * @param {string | undefined} model The hash of the artifact that the settings were for.
   */
  async #fill(values, sources, model) {
    this.#isFilling = true;
    if (sources) await this.#form.fillSources(sources);
    this.#isFilling = false;
    const misfits = this.#form.fill(values).map((name) => `"${name}"`);
    const causes = [];
    if (misfits.length) causes.push(`this form cannot take their value of ${misfits.join(", ")}`);
    if (!sources) causes.push("they also had pictures, which a link cannot hold");
    if (model && model !== this.#hash) causes.push("they were for another version of this model");
    say(notice, causes.length ? `These settings may paint another picture: ${causes.join(", and ")}.` : "");
  }

  /** The address of one of the visitor's own pictures brings back the pictures that it was made from too. */
  async #followAddress() {
    const { values, hadPictures, model } = readAddress();
    const painted = await this.#gallery.showAddressed();
    await this.#fill(
      values,
      painted?.sources ?? (hadPictures ? undefined : { files: {}, strokes: [] }),
      model,
    );
    await this.#showCost();
  }

  #onEdit() {
    if (this.#isFilling) return;
    const hasPictures = Object.keys(this.#form.sources().files).length > 0;
    writeAddress(addressOf(this.#form.values(), hasPictures), false);
    say(notice, "");
    this.#showCost();
  }

  /** @param {Painted} painted */
  async #reuse(painted) {
    await this.#fill(painted.values, painted.sources, painted.model);
    writeAddress(linkTo(painted), true);
    this.#showCost();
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
    const [settings, sources, touched] = [form.settings(values), form.sources(), form.touchedPictures()];
    const size = settings.hires?.size ?? form.size();
    const controller = new AbortController();
    this.#setRunning(controller);
    hideProblem();
    say(notice, "");
    this.#gallery.setBusy(true);
    try {
      const painting = paintWithProgress(this.#model, { ...settings, signal: controller.signal }, size);
      element("easel", HTMLElement).scrollIntoView({ block: "nearest" });
      const { pixels, summary } = await painting;
      const parameters = await recordOf(this.#index, info, settings, pixels, sources.files, touched);
      const png = await encodePng(pixels, { Software: this.#index.compiler, parameters });
      const painted = { time: Date.now(), png, values, sources, model: this.#hash };
      writeAddress(linkTo(painted), true);
      await this.#gallery.add(painted);
      report(summary);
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
  await new Page(model, index, index.recipe, await artifactHash(index)).open();
}

start()
  .catch((error) => showProblem(error, "reload the page"))
  .finally(() => element("opening", HTMLElement).remove());
