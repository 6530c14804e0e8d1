// The form: a field for each of the recipe's controls, and the way from those fields to the runtime's settings.
//
// The *values* of the fields that have an effect are all strings. The address and the history hold just those, with the
// *sources* beside them in the history.

/** @import { Info, Settings } from "../diffc.js" */
/** @import { Recipe } from "../src/format.js" */
/** @import { Stroke } from "./editor.js" */
/** @import { Input } from "./fields.js" */
import { Editor } from "./editor.js";
import { element, make } from "./elements.js";
import { choice, Field, Group, numberInput, slider } from "./fields.js";
import { Picker } from "./picker.js";
import { spellBytes, spellSize } from "./words.js";

/** @typedef {Record<string, string>} Values */
/** The file of each picker that has one, by its name, and the mask. @typedef {{ files: Record<string, File>, strokes: Stroke[] }} Sources */

/** No model paints anything but noise above this. */
const MOST_GUIDANCE = 50;
const MOST_WEIGHT = 2;

/** @param {string} size */
function parseSize(size) {
  const [width, height] = size.split("x").map(Number);
  return { width, height };
}

export class Form {
  element = element("form", HTMLFormElement);
  #recipe;
  #info;
  #onChange;
  /** @type {Map<string, Field>} */
  #fields = new Map();
  /** @type {Map<string, Picker>} */
  #pickers = new Map();
  /** Each brings a part of the form in line with the other parts. @type {(() => void)[]} */
  #rules = [];
  /** @type {Editor | undefined} */
  #editor;
  /** Until the visitor sets a strength, it follows the model's defaults with and without a mask. */
  #isStrengthChosen = false;

  /** @param {Recipe} recipe @param {Info} info @param {() => void} onChange */
  constructor(recipe, info, onChange) {
    this.#recipe = recipe;
    this.#info = info;
    this.#onChange = onChange;
    const { controls } = recipe;
    this.#addTexts();
    this.#addSampling();
    if (controls.adapters) this.#addAdapters(info.adapters ?? {});
    if (controls.image) this.#addImage();
    if (controls.reference) this.#addReferences(info.references);
    if (controls.control) this.#addHints(controls.control.count ?? 0);
    if (controls.hires) this.#addSecondPass();
    this.element.addEventListener("input", () => this.#applyRules());
    this.element.addEventListener("change", onChange);
    this.#applyRules();
  }

  /** @param {Field} field @param {Group} [group] */
  #place(field, group) {
    if (group) group.body.append(field.element);
    else element("ending", HTMLElement).before(field.element);
    return field;
  }

  /** @param {string} name @param {string} label @param {Input} input @param {Group} [group] */
  #add(name, label, input, group) {
    const field = this.#place(new Field(name, label, input), group);
    this.#fields.set(name, field);
    return field;
  }

  /** @param {string} name @param {string} label @param {Group} group @param {string} [backdrop] */
  #addPicker(name, label, group, backdrop) {
    const picker = new Picker(name, label, () => this.#changed(), backdrop);
    this.#pickers.set(name, picker);
    this.#place(picker, group);
    return picker;
  }

  /** @param {string} title */
  #addGroup(title) {
    const group = new Group(title);
    element("ending", HTMLElement).before(group.element);
    return group;
  }

  /** @param {string} name */
  #value(name) {
    return this.#fields.get(name)?.input.value;
  }

  #addTexts() {
    const { controls, sampling, actions } = this.#recipe;
    const { prompt = "", negative = "", guidance } = this.#info;
    const placeholder = "a red kite over a wheat field, oil painting";
    if (controls.prompt)
      this.#add("prompt", "Prompt", make("textarea", { rows: 3, placeholder, value: prompt }));
    const readers = actions.filter((action) => action.do === "tokenize" && action.control === "negative");
    const needsGuidance = readers.every(({ when }) => when?.includes("guided"));
    if (!readers.length || (needsGuidance && !sampling?.guides)) return;
    const avoided = this.#add("negative", "What to avoid", make("input", { type: "text", value: negative }));
    if (!needsGuidance) return;
    const least = 1 - (sampling?.guidance_offset ?? 0);
    const reason = `This has an effect only at a guidance above ${least}.`;
    this.#rules.push(() => avoided.offer(Number(this.#value("guidance") || guidance) > least, reason));
  }

  #addSampling() {
    const { steps, guidance, samplers, sizes } = this.#info;
    if (steps) {
      this.#add(
        "seed",
        "Seed",
        numberInput(0, Number.MAX_SAFE_INTEGER, undefined, { placeholder: "Random" }),
      );
      this.#add("steps", "Steps", numberInput(1, this.#mostSteps(), steps));
    }
    const { sampling, actions } = this.#recipe;
    const isInput = actions.some((action) => action.do === "number" && action.control === "guidance");
    if (guidance !== undefined && (sampling?.guides || isInput)) {
      const input = numberInput(Math.min(0, guidance), Math.max(MOST_GUIDANCE, guidance), guidance, {
        step: "any",
      });
      this.#add("guidance", "Guidance", input);
    }
    if (samplers.length > 1) this.#add("sampler", "Sampler", choice(samplers.map((name) => [name, name])));
    if (sizes.length > 1) this.#add("size", "Size", choice(this.#sizeOptions()));
  }

  #mostSteps() {
    const process = this.#recipe.sampling?.process;
    return process?.kind === "diffusion" ? process.alphas_cumprod.length : (process?.training_steps ?? 1);
  }

  /** @returns {[string, string][]} */
  #sizeOptions() {
    return this.#info.sizes.map((size) => [spellSize(size), `${size.width} × ${size.height}`]);
  }

  /** @param {Record<string, number>} sizes The bytes of each. */
  #addAdapters(sizes) {
    const group = this.#addGroup("Styles");
    for (const [name, bytes] of Object.entries(sizes)) {
      const field = this.#add(`with.${name}`, name, slider(-MOST_WEIGHT, MOST_WEIGHT, 0), group);
      field.advise(`0 is off, and 1 is as it was trained. It takes ${spellBytes(bytes)}.`);
    }
    this.#rules.push(() => group.showUse(Object.keys(this.#adapters()).join(", ")));
  }

  #adapters() {
    const names = Object.keys(this.#info.adapters ?? {});
    const weights = names.map((name) => [name, Number(this.#value(`with.${name}`))]);
    return Object.fromEntries(weights.filter(([, weight]) => weight));
  }

  #addImage() {
    const { image, mask, strength } = this.#recipe.controls;
    const group = this.#addGroup("Start from a picture");
    group.element.open = !!image.required;
    const picker = this.#addPicker("image", "Picture", group);
    const editor = new Editor(!!mask, image.channels === 2 || image.channels === 4, () => this.#changed());
    this.#editor = editor;
    group.body.append(editor.element);
    this.#rules.push(() => {
      // An upscaler takes a picture at its own size.
      editor.show(picker.bitmap, (this.#recipe.tiles && picker.bitmap) || this.size());
      group.showUse(picker.file ? `${picker.file.name}${editor.isMasked ? ", with a mask" : ""}` : "");
    });
    if (!strength) return;

    const field = this.#add("strength", "Strength", slider(0.01, 1, Number(strength.default)), group);
    field.advise("How much of the picture is painted anew.");
    field.input.addEventListener("input", () => {
      this.#isStrengthChosen = true;
    });
    this.#rules.push(() => {
      field.offer(!!picker.file);
      const withMask = (editor.isMasked || mask?.required) && strength.default_with?.mask;
      if (!this.#isStrengthChosen) field.input.value = `${withMask || strength.default}`;
    });
  }

  /** @param {number} count */
  #addReferences(count) {
    const group = this.#addGroup("Edit or draw on pictures");
    /** @type {Picker[]} */
    const pickers = [];
    for (let number = 1; number <= count; number++) {
      pickers.push(this.#addPicker(`reference${number}`, `Reference ${number}`, group, "#fff"));
    }
    this.#rules.push(() => {
      const firstEmpty = pickers.find(({ file }) => !file);
      for (const picker of pickers) picker.offer(!!picker.file || picker === firstEmpty);
      group.showUse(pickers.flatMap(({ file }) => file?.name ?? []).join(", "));
    });
  }

  /** @param {number} count */
  #addHints(count) {
    const group = this.#addGroup("Guide by a sketch or a pose");
    /** @type {Picker[]} */
    const pickers = [];
    for (let number = 1; number <= count; number++) {
      const name = `hint${number}`;
      const picker = this.#addPicker(name, count > 1 ? `Hint ${number}` : "Hint", group, "#000");
      const fields = [
        this.#add(`${name}.scale`, "How hard it guides", slider(0, MOST_WEIGHT, 1), group),
        this.#add(`${name}.start`, "From this share of the steps", slider(0, 1, 0), group),
        this.#add(`${name}.end`, "To this share of the steps", slider(0, 1, 1), group),
      ];
      pickers.push(picker);
      this.#rules.push(() => {
        for (const field of fields) field.offer(!!picker.file);
      });
    }
    this.#rules.push(() => group.showUse(pickers.flatMap(({ file }) => file?.name ?? []).join(", ")));
  }

  #addSecondPass() {
    const group = this.#addGroup("Enlarge in a second pass");
    const sizes = choice([["", "None"], ...this.#sizeOptions()]);
    const size = this.#add("hires", "Enlarge to", sizes, group);
    const fields = [
      this.#add(
        "hires.steps",
        "Its steps",
        numberInput(1, this.#mostSteps(), undefined, { placeholder: "The same" }),
        group,
      ),
      this.#add("hires.strength", "How much it repaints", slider(0.01, 1, 0.5), group),
    ];
    this.#rules.push(() => {
      const { width, height } = this.size();
      for (const option of [...sizes.options].slice(1)) {
        const other = parseSize(option.value);
        option.disabled = other.width * other.height <= width * height;
        if (option.disabled && option.selected) sizes.value = "";
      }
      const hasMask = !!this.#editor?.isMasked || this.#info.needsMask;
      size.offer(!hasMask, "A second pass would repaint what the mask keeps.");
      const isUsed = !hasMask && !!sizes.value;
      for (const field of fields) field.offer(isUsed);
      group.showUse(isUsed ? sizes.selectedOptions[0].text : "");
    });
  }

  #applyRules() {
    for (const rule of this.#rules) rule();
    for (const field of this.#fields.values()) field.showFigure();
  }

  #changed() {
    this.#applyRules();
    this.#onChange();
  }

  /** The size of the first pass. */
  size() {
    return parseSize(this.#value("size") ?? spellSize(this.#info.sizes[0]));
  }

  /** An empty field is left out, unless it overrides a default. @returns {Values} */
  values() {
    const fields = [...this.#fields.values()];
    const kept = fields.filter(({ input, initial }) => !input.disabled && (input.value || initial));
    return Object.fromEntries(kept.map(({ name, input }) => [name, input.value]));
  }

  /** @returns {Sources} */
  sources() {
    const files = [...this.#pickers].flatMap(([name, { file }]) => (file ? [[name, file]] : []));
    return { files: Object.fromEntries(files), strokes: this.#editor?.strokes ?? [] };
  }

  /** Sets every field to its value or its default. It gives the names of the values that this form cannot hold. @param {Values} values */
  fill(values) {
    for (const field of this.#fields.values()) {
      field.set(values[field.name] ?? field.initial);
      field.mark("");
    }
    this.#isStrengthChosen = "strength" in values;
    this.#applyRules();
    return Object.keys(values).filter((name) => {
      const held = this.#value(name) ?? (name === "size" ? spellSize(this.size()) : undefined);
      const isSameNumber = held && Number(held) === Number(values[name]);
      return held?.toLowerCase() !== values[name].toLowerCase() && !isSameNumber;
    });
  }

  /** @param {Sources} sources */
  async fillSources({ files, strokes }) {
    await Promise.all([...this.#pickers].map(([name, picker]) => picker.choose(files[name])));
    this.#editor?.setStrokes(strokes);
  }

  /** Marks a field and goes to it. It gives false if there is no such field. @param {string} name @param {string} fault */
  blame(name, fault) {
    const field = this.#fields.get(name) ?? this.#pickers.get(name);
    field?.mark(fault);
    field?.element.closest("details")?.setAttribute("open", "");
    field?.input.focus();
    field?.element.scrollIntoView({ block: "nearest" });
    return !!field;
  }

  /** Marks the fields that are wrong on their face, and gives whether none is. */
  check() {
    /** @type {[string, string][]} */
    const faults = [];
    for (const field of [...this.#fields.values(), ...this.#pickers.values()]) {
      field.mark("");
      const fault = field.findFault();
      if (fault) faults.push([field.name, fault]);
    }
    for (const [name, { file }] of this.#pickers) {
      if (name === "image" && !file && this.#info.needsImage) faults.push([name, "Choose a picture first."]);
      if (file && Number(this.#value(`${name}.start`)) >= Number(this.#value(`${name}.end`))) {
        faults.push([`${name}.end`, "This must be above the share that it starts from."]);
      }
    }
    // The last one that is blamed keeps the focus.
    for (const [name, fault] of faults.toReversed()) this.blame(name, fault);
    return !faults.length;
  }

  /** The names of the pickers whose pictures the model does not get as their files have them. */
  touchedPictures() {
    const names = [...this.#pickers].flatMap(([name, { isUntouched }]) => (isUntouched ? [] : name));
    return this.#editor?.isUntouched ? names : [...names, "image"];
  }

  /** @param {Values} values Those of the form, perhaps with a seed. @returns {Settings} */
  settings(values) {
    /** @param {string} name */
    const number = (name) => (values[name] ? Number(values[name]) : undefined);
    /** @type {Settings} */
    const settings = {
      prompt: values.prompt,
      negative: values.negative,
      seed: number("seed"),
      steps: number("steps"),
      guidance: number("guidance"),
      sampler: values.sampler,
      strength: number("strength"),
      size: this.size(),
      adapters: this.#adapters(),
    };
    if (values.hires) {
      const size = parseSize(values.hires);
      settings.hires = { size, strength: number("hires.strength"), steps: number("hires.steps") };
    }
    const hints = [];
    const references = [];
    for (const [name, { bitmap: image }] of this.#pickers) {
      const [scale, start, end] = ["scale", "start", "end"].map((key) => number(`${name}.${key}`));
      if (name.startsWith("hint")) hints.push(image && scale ? { image, scale, start, end } : null);
      if (name.startsWith("reference") && image) references.push(image);
      if (name === "image" && image) settings.image = this.#editor?.picture();
    }
    if (hints.some(Boolean)) settings.control = hints;
    if (references.length) settings.reference = references;
    if (settings.image && (this.#editor?.isMasked || this.#info.needsMask)) {
      settings.mask = this.#editor?.maskPicture();
    }
    return settings;
  }
}
