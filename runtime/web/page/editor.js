// The starting picture, and the mask that is brushed over it.
//
// The mask is a list of strokes, measured in shares of the picture's own width. So it stays on the same things when
// another size crops the picture differently, and a stroke can be taken back.

/** @import { Size } from "../diffc.js" */
import { drawing, element } from "./elements.js";

/** A stroke without points clears the mask. @typedef {{ points: number[][], width: number, erases: boolean }} Stroke */

/** As a share of the canvas. */
const KEY_STRIDE = 0.04;
/** @type {Record<string, number[]>} */
const KEY_MOVES = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
/** The mask is striped in both, so it shows on a picture of either. */
const MASK_COLOURS = ["#ff2d95", "#20124d"];
const STRIPES = 48;

export class Editor {
  element = element("editor", HTMLElement);
  /** @type {Stroke[]} */
  strokes = [];
  isMasked = false;
  /** Whether the model gets the file's own pixels. */
  isUntouched = false;
  #source = element("source", HTMLCanvasElement);
  #mask = element("mask", HTMLCanvasElement);
  #eraser = element("erase", HTMLButtonElement);
  #brushWidth = element("brush-width", HTMLInputElement);
  #cursor = element("brush", HTMLElement);
  #keepsAlpha;
  #onChange;
  /** @type {ImageBitmap | undefined} */
  #bitmap;
  /** The picture's transparent parts, which start as its mask. @type {ImageData | undefined} */
  #holes;
  /** Where the picture lies on the canvas, and its width there. */
  #place = { left: 0, top: 0, across: 1 };
  /** From 0 to 1 on each side of the canvas. */
  #brush = [0.5, 0.5];
  /** @type {Stroke | undefined} */
  #stroke;

  /** @param {boolean} takesMask @param {boolean} keepsAlpha @param {() => void} onChange */
  constructor(takesMask, keepsAlpha, onChange) {
    this.takesMask = takesMask;
    this.#keepsAlpha = keepsAlpha;
    this.#onChange = onChange;
    for (const part of this.element.querySelectorAll("[data-masks]"))
      part.toggleAttribute("hidden", !takesMask);
    this.#eraser.onclick = () => {
      this.#eraser.ariaPressed = `${this.#eraser.ariaPressed !== "true"}`;
    };
    element("undo", HTMLElement).onclick = () => this.setStrokes(this.strokes.slice(0, -1));
    element("clear", HTMLElement).onclick = () =>
      this.setStrokes([...this.strokes, { points: [], width: 0, erases: true }]);
    this.#listenToPointer();
    this.#listenToKeys();
  }

  #listenToPointer() {
    const mask = this.#mask;
    /** @param {PointerEvent} event */
    const follow = (event) =>
      this.#move([event.offsetX / mask.clientWidth, event.offsetY / mask.clientHeight]);
    mask.onpointermove = follow;
    mask.onpointerdown = (event) => {
      if (event.button !== 0) return;
      mask.setPointerCapture(event.pointerId);
      follow(event);
      this.#begin();
    };
    mask.onlostpointercapture = () => this.#end();
  }

  #listenToKeys() {
    const mask = this.#mask;
    mask.onkeydown = (event) => {
      const move = KEY_MOVES[event.key];
      if (move)
        this.#move(this.#brush.map((at, side) => Math.min(Math.max(at + KEY_STRIDE * move[side], 0), 1)));
      else if (event.key === " ") this.#begin();
      else return;
      event.preventDefault();
    };
    mask.onkeyup = (event) => event.key === " " && this.#end();
    mask.onfocus = () => this.#move(this.#brush);
    mask.onblur = () => this.#end();
  }

  /** Shows a picture at the size to be painted, cropped to fill it. Another picture starts with no strokes. @param {ImageBitmap | undefined} bitmap @param {Size} size */
  show(bitmap, { width, height }) {
    if (bitmap === this.#bitmap && width === this.#source.width && height === this.#source.height) return;
    if (bitmap !== this.#bitmap) this.strokes = [];
    this.#bitmap = bitmap;
    this.#holes = undefined;
    this.element.hidden = !bitmap;
    for (const canvas of [this.#source, this.#mask]) Object.assign(canvas, { width, height });
    if (bitmap) this.#drawPicture(bitmap);
    this.#drawMask();
    this.#findMask();
  }

  /** @param {ImageBitmap} bitmap */
  #drawPicture(bitmap) {
    const { width, height } = this.#source;
    const scale = Math.max(width / bitmap.width, height / bitmap.height);
    const [across, down] = [scale * bitmap.width, scale * bitmap.height];
    this.#place = { left: (width - across) / 2, top: (height - down) / 2, across };
    const context = Object.assign(drawing(this.#source), { imageSmoothingQuality: "high" });
    context.drawImage(bitmap, this.#place.left, this.#place.top, across, down);

    const pixels = context.getImageData(0, 0, width, height);
    let isOpaque = true;
    for (let alpha = 3; alpha < pixels.data.length; alpha += 4) {
      isOpaque &&= pixels.data[alpha] === 255;
      pixels.data[alpha] = pixels.data[alpha] < 128 ? 255 : 0;
    }
    this.isUntouched = isOpaque && bitmap.width === width && bitmap.height === height;
    if (isOpaque || this.#keepsAlpha) return;
    if (this.takesMask) this.#holes = pixels;
    // A model would take transparent pixels for black, so it gets the white that is shown.
    Object.assign(context, { globalCompositeOperation: "destination-over", fillStyle: "#fff" });
    context.fillRect(0, 0, width, height);
  }

  /** @param {Stroke[]} strokes */
  setStrokes(strokes) {
    this.strokes = strokes;
    this.#drawMask();
    this.#findMask();
    this.#onChange();
  }

  #begin() {
    if (this.#stroke) return;
    const width = (this.#brushWidth.valueAsNumber * this.#mask.width) / this.#place.across;
    this.#stroke = { points: [], width, erases: this.#eraser.ariaPressed === "true" };
    this.strokes = [...this.strokes, this.#stroke];
    this.#move(this.#brush);
  }

  /** @param {number[]} to */
  #move(to) {
    this.#brush = to;
    const [left, top, width] = [...to, this.#brushWidth.valueAsNumber].map((share) => `${100 * share}%`);
    Object.assign(this.#cursor.style, { left, top, width });
    if (!this.#stroke) return;
    const place = this.#place;
    const point = [to[0] * this.#mask.width - place.left, to[1] * this.#mask.height - place.top];
    this.#stroke.points.push(point.map((at) => at / place.across));
    this.#drawMask();
  }

  #end() {
    if (!this.#stroke) return;
    this.#stroke = undefined;
    this.setStrokes(this.strokes);
  }

  #drawMask() {
    const { width, height } = this.#mask;
    const { left, top, across } = this.#place;
    const context = Object.assign(drawing(this.#mask), { lineCap: "round", lineJoin: "round" });
    context.clearRect(0, 0, width, height);
    if (this.#holes) context.putImageData(this.#holes, 0, 0);
    for (const { points, width: share, erases } of this.strokes) {
      if (!points.length) context.clearRect(0, 0, width, height);
      context.globalCompositeOperation = erases ? "destination-out" : "source-over";
      context.lineWidth = share * across;
      context.beginPath();
      for (const [x, y] of points) {
        context.lineTo(left + x * across, top + y * across);
        // A line of no length draws nothing.
        context.lineTo(left + x * across + 0.01, top + y * across);
      }
      context.stroke();
    }
    const stripes = context.createLinearGradient(0, 0, width, height);
    for (let stripe = 0; stripe <= STRIPES; stripe++) {
      stripes.addColorStop(stripe / STRIPES, MASK_COLOURS[stripe % 2]);
    }
    Object.assign(context, { globalCompositeOperation: "source-in", fillStyle: stripes });
    context.fillRect(0, 0, width, height);
  }

  #findMask() {
    const { width, height } = this.#mask;
    const pixels = this.takesMask && this.#bitmap && drawing(this.#mask).getImageData(0, 0, width, height);
    this.isMasked = !!pixels && pixels.data.some((level, at) => at % 4 === 3 && level >= 128);
  }

  /** The picture as it is shown. */
  picture() {
    return drawing(this.#source).getImageData(0, 0, this.#source.width, this.#source.height);
  }

  /** White where the picture is to be repainted, which is everywhere if nothing is brushed. */
  maskPicture() {
    const pixels = drawing(this.#mask).getImageData(0, 0, this.#mask.width, this.#mask.height);
    for (let at = 0; at < pixels.data.length; at += 4) {
      pixels.data.fill(!this.isMasked || pixels.data[at + 3] >= 128 ? 255 : 0, at, at + 3);
      pixels.data[at + 3] = 255;
    }
    return pixels;
  }
}
