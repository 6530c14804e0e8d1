// The parts that the form is made of: a field with its label, and a group of fields that can be folded away.

import { make, say } from "./elements.js";

/** @typedef {HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement} Input */

export class Field {
  #hint = make("small", { hidden: true });
  #fault = make("small", { className: "fault", role: "alert", hidden: true });
  #figure = make("span", { ariaHidden: "true" });

  /** @param {string} name Its key in the address, and its input's id. @param {string} label @param {Input} input */
  constructor(name, label, input) {
    this.name = name;
    this.label = label;
    this.input = input;
    this.initial = input.value;
    input.id = encodeURIComponent(name);
    this.#hint.id = `${input.id}:hint`;
    this.#fault.id = `${input.id}:fault`;
    input.setAttribute("aria-describedby", `${this.#hint.id} ${this.#fault.id}`);
    const heading = make("div", {}, make("label", { htmlFor: input.id }, label), this.#figure);
    const isNarrow = input.type === "number" || input instanceof HTMLSelectElement;
    const className = isNarrow ? "field" : "field wide";
    this.element = make("div", { className }, heading, input, this.#hint, this.#fault);
    input.addEventListener("input", () => this.mark(""));
  }

  /** A field that has no effect is disabled, which also leaves it out of the settings. @param {boolean} hasEffect @param {string} [reason] Why not. Without one, it is hidden. */
  offer(hasEffect, reason) {
    this.input.disabled = !hasEffect;
    this.element.hidden = !hasEffect && !reason;
    if (reason) this.advise(hasEffect ? "" : reason);
  }

  /** @param {string} value One that a list lacks gives the list its default. */
  set(value) {
    const { input } = this;
    input.value = value;
    if (!(input instanceof HTMLSelectElement)) return;
    input.value = value.toLowerCase();
    if (!input.value) input.value = this.initial;
  }

  /** @param {string} text */
  advise(text) {
    say(this.#hint, text);
  }

  /** Says what is wrong with it, or that nothing is. @param {string} text */
  mark(text) {
    say(this.#fault, text);
    this.input.ariaInvalid = text ? "true" : null;
  }

  /** A slider does not show its own number. */
  showFigure() {
    if (this.input.type === "range") this.#figure.textContent = this.input.value;
  }

  /** What is wrong with its value, if anything is. */
  findFault() {
    const { input } = this;
    if (input.checkValidity() || !(input instanceof HTMLInputElement)) return "";
    return `Give a ${input.step === "any" ? "" : "whole "}number from ${input.min} to ${input.max}.`;
  }
}

/** One without a default may be empty. @param {number} min @param {number} max @param {number | undefined} initial @param {Partial<HTMLInputElement>} [more] */
export function numberInput(min, max, initial, more) {
  const range = { min: `${min}`, max: `${max}`, required: initial !== undefined };
  // A slider rounds its value to the step that it has at that moment.
  return make("input", { type: "number", ...range, ...more, value: `${initial ?? ""}` });
}

/** @param {number} min @param {number} max @param {number} initial */
export const slider = (min, max, initial) => numberInput(min, max, initial, { type: "range", step: "0.01" });

/** @param {[string, string][]} options The value and the label of each. */
export const choice = (options) =>
  make("select", {}, ...options.map(([value, label]) => new Option(label, value)));

export class Group {
  #use = make("span", { className: "use" });
  body = make("div", { className: "fields" });

  /** @param {string} title */
  constructor(title) {
    this.element = make("details", { className: "wide" }, make("summary", {}, title, this.#use), this.body);
  }

  /** Says in its title what of it has an effect, since it may be folded. It unfolds when that starts. @param {string} text */
  showUse(text) {
    if (text && !this.#use.textContent) this.element.open = true;
    this.#use.textContent = text && `In use: ${text}`;
  }
}
