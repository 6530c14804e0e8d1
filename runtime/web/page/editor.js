// The starting picture, and the mask that is painted over it.

/** @import { Settings, Size } from "../diffc.js" */
import { drawing, element } from "./elements.js";

/** As shares of the picture's width. */
const BRUSH_WIDTH = 0.12;
const KEY_STRIDE = 0.04;
/** @type {Record<string, number[]>} */
const KEY_MOVES = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
  " ": [0, 0],
};

export class Editor {
  #file = element("file", HTMLInputElement);
  #strength = element("strength", HTMLInputElement);
  #source = element("source", HTMLCanvasElement);
  #mask = element("mask", HTMLCanvasElement);
  #size;
  /** @type {ImageBitmap | undefined} */
  #bitmap;
  #isMasked = false;
  /** From 0 to 1 on each side. */
  #brush = [0.5, 0.5];

  /** @param {() => Size} size @param {(message: string) => void} onProblem */
  constructor(size, onProblem) {
    this.#size = size;
    this.#file.onchange = async () => {
      const [file] = this.#file.files ?? [];
      this.#bitmap =
        file &&
        (await createImageBitmap(file).catch(
          () => void onProblem(`${file.name} cannot be read as a picture.`),
        ));
      this.reset();
    };
    element("clear", HTMLElement).onclick = () => this.reset();
    element("remove", HTMLElement).onclick = () => {
      [this.#bitmap, this.#file.value] = [undefined, ""];
      this.reset();
      this.#file.focus();
    };

    const mask = this.#mask;
    /** @param {PointerEvent} event */
    const pointed = (event) => [event.offsetX / mask.clientWidth, event.offsetY / mask.clientHeight];
    mask.onpointerdown = (event) => {
      mask.setPointerCapture(event.pointerId);
      this.#brush = pointed(event);
      this.#move(this.#brush, true);
    };
    mask.onpointermove = (event) => {
      if (mask.hasPointerCapture(event.pointerId)) this.#move(pointed(event), true);
    };
    mask.onkeydown = (event) => {
      const move = KEY_MOVES[event.key];
      if (!move) return;
      event.preventDefault();
      this.#move(
        this.#brush.map((at, side) => Math.min(Math.max(at + KEY_STRIDE * move[side], 0), 1)),
        event.key === " ",
      );
    };
  }

  /** Shows the picture at the size to be painted, cropped to fill it. Only its transparent parts are masked. */
  reset() {
    const { width, height } = this.#size();
    for (const canvas of [this.#source, this.#mask]) Object.assign(canvas, { width, height });
    this.#isMasked = false;
    const bitmap = this.#bitmap;
    element("editor", HTMLElement).hidden = !bitmap;
    if (!bitmap) return;
    const scale = Math.max(width / bitmap.width, height / bitmap.height);
    const [across, down] = [scale * bitmap.width, scale * bitmap.height];
    Object.assign(drawing(this.#source), { imageSmoothingQuality: "high" }).drawImage(
      bitmap,
      (width - across) / 2,
      (height - down) / 2,
      across,
      down,
    );

    const holes = drawing(this.#source).getImageData(0, 0, width, height);
    holes.data.set(holes.data.map((_, at) => (holes.data[at | 3] < 128 ? 255 : 0)));
    drawing(this.#mask).putImageData(holes, 0, 0);
    this.#isMasked = holes.data.includes(255);
    if (this.#isMasked) this.#strength.value = "1";
  }

  /** @param {number[]} to @param {boolean} paints */
  #move(to, paints) {
    const { width, height } = this.#mask;
    if (paints) {
      const context = Object.assign(drawing(this.#mask), {
        strokeStyle: "#fff",
        lineCap: "round",
        lineWidth: BRUSH_WIDTH * width,
      });
      context.beginPath();
      context.moveTo(this.#brush[0] * width, this.#brush[1] * height);
      // A line of no length draws nothing.
      context.lineTo(to[0] * width + 0.01, to[1] * height);
      context.stroke();
      if (!this.#isMasked) this.#strength.value = "1";
      this.#isMasked = true;
    }
    this.#brush = to;
    Object.assign(element("brush", HTMLElement).style, { left: `${100 * to[0]}%`, top: `${100 * to[1]}%` });
  }

  /** @param {boolean} needsMask @returns {Settings} */
  settings(needsMask) {
    if (!this.#bitmap) return {};
    const { width, height } = this.#mask;
    const mask = drawing(new OffscreenCanvas(width, height));
    mask.fillStyle = this.#isMasked ? "#000" : "#fff";
    mask.fillRect(0, 0, width, height);
    mask.drawImage(this.#mask, 0, 0);
    return {
      image: drawing(this.#source).getImageData(0, 0, width, height),
      mask: this.#isMasked || needsMask ? mask.getImageData(0, 0, width, height) : undefined,
      strength: this.#strength.valueAsNumber,
    };
  }
}
