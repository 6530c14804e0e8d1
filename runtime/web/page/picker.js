// A field that takes a picture's file.

import { drawing, make } from "./elements.js";
import { Field } from "./fields.js";

/** Browsers decode these to pixels. An SVG has no pixels of its own. */
const PICTURE_TYPES = "image/png,image/jpeg,image/webp,image/avif,image/gif";
const THUMBNAIL_SIDE = 160;

/** A picture over a plain colour, so that the model gets what is shown. An opaque one stays itself. @param {ImageBitmap} bitmap @param {string} colour */
function flattened(bitmap, colour) {
  const { width, height } = bitmap;
  const canvas = new OffscreenCanvas(width, height);
  const context = drawing(canvas);
  context.drawImage(bitmap, 0, 0);
  const { data } = context.getImageData(0, 0, width, height);
  if (data.every((level, at) => at % 4 < 3 || level === 255)) return bitmap;
  Object.assign(context, { globalCompositeOperation: "destination-over", fillStyle: colour });
  context.fillRect(0, 0, width, height);
  return canvas.transferToImageBitmap();
}

export class Picker extends Field {
  /** @type {File | undefined} */
  file;
  /** @type {ImageBitmap | undefined} */
  bitmap;
  /** Whether the bitmap has the file's own pixels. */
  isUntouched = true;
  #backdrop;
  #onChange;
  #thumbnail = make("canvas", { className: "thumbnail" });
  #chosen;

  /**
   * @param {string} name @param {string} label @param {() => void} onChange
   * @param {string} [backdrop] What goes behind transparent parts. Without one, the caller shows the picture.
   */
  constructor(name, label, onChange, backdrop) {
    const input = make("input", { type: "file", accept: PICTURE_TYPES });
    super(name, label, input);
    this.#onChange = onChange;
    this.#backdrop = backdrop;
    const remove = make("button", { type: "button" }, "Remove the picture");
    this.#chosen = make("div", { className: "row", hidden: true }, backdrop ? this.#thumbnail : "", remove);
    this.element.append(this.#chosen);
    // A dialog that is dismissed empties the input.
    input.onchange = () => this.choose(input.files?.[0] ?? this.file);
    remove.onclick = () => {
      input.focus();
      this.choose(undefined);
    };
  }

  /** A file that is no picture leaves the last one in its place. @param {File | undefined} file */
  async choose(file) {
    this.mark("");
    if (file !== this.file) {
      try {
        const bitmap = file && (await createImageBitmap(file));
        // A browser refuses to read a file that has changed since it was chosen, so its bytes are kept.
        const copy = file && new File([await file.arrayBuffer()], file.name, { type: file.type });
        this.bitmap = bitmap && this.#backdrop ? flattened(bitmap, this.#backdrop) : bitmap;
        this.isUntouched = this.bitmap === bitmap;
        this.file = copy;
      } catch {
        this.mark(`${file?.name} cannot be read as a picture. Choose a PNG, a JPEG or a WebP.`);
      }
    }
    this.#show();
    this.#onChange();
  }

  #show() {
    const { file, bitmap } = this;
    const files = new DataTransfer();
    if (file) files.items.add(file);
    Object.assign(this.input, { files: files.files });
    this.#chosen.hidden = !bitmap;
    if (!bitmap) return;
    const scale = THUMBNAIL_SIDE / Math.max(bitmap.width, bitmap.height);
    const [width, height] = [Math.ceil(scale * bitmap.width), Math.ceil(scale * bitmap.height)];
    drawing(Object.assign(this.#thumbnail, { width, height })).drawImage(bitmap, 0, 0, width, height);
  }
}
