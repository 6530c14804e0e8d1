// The finished pictures, of which one is on the easel with its settings and its buttons.

/** @import { Size } from "../diffc.js" */
/** @import { Painted } from "./store.js" */
import { addressOf } from "./address.js";
import { report, showPicture } from "./easel.js";
import { element, make } from "./elements.js";
import { forgetPicture, storedPictures, storePicture } from "./store.js";

/** The settings that a caption has, with their words. @type {Record<string, string>} */
const CAPTIONED = {
  negative: "Avoiding",
  seed: "Seed",
  steps: "Steps",
  guidance: "Guidance",
  sampler: "Sampler",
  size: "Size",
  strength: "Strength",
  hires: "Enlarged to",
};

/** @param {Painted} painted */
function captionOf({ values, sources }) {
  const parts = [];
  for (const [name, words] of Object.entries(CAPTIONED)) {
    if (values[name]) parts.push(`${words} ${values[name]}`);
  }
  for (const [name, value] of Object.entries(values)) {
    if (name.startsWith("with.") && Number(value)) parts.push(`${name.slice("with.".length)} ${value}`);
  }
  for (const file of Object.values(sources.files)) parts.push(`From ${file.name}`);
  return [make("strong", {}, values.prompt ?? ""), parts.join(" · ")];
}

/** @param {Painted} painted */
export const linkTo = ({ values, sources, model }) =>
  addressOf(values, Object.keys(sources.files).length > 0, model);

export class Gallery {
  /** Each picture's button, and the address of its PNG. @type {Map<Painted, { button: HTMLElement, url: string }>} */
  #items = new Map();
  /** @type {Painted | undefined} */
  #chosen;
  /** @type {Painted | undefined} */
  #removed;
  /** While a picture is being painted, its previews have the easel. */
  #isBusy = false;
  #blankSize;
  #restoreButton = element("restore", HTMLButtonElement);

  /** @param {() => Size} blankSize @param {(painted: Painted) => void} onReuse */
  constructor(blankSize, onReuse) {
    this.#blankSize = blankSize;
    /** @param {string} id @param {(painted: Painted) => void} act */
    const onPress = (id, act) => {
      element(id, HTMLElement).onclick = () => this.#chosen && act(this.#chosen);
    };
    onPress("save", (painted) => this.#save(painted));
    onPress("share", (painted) => this.#share(painted));
    onPress("discard", (painted) => this.#remove(painted));
    onPress("reuse", onReuse);
    this.#restoreButton.onclick = async () => {
      if (this.#removed) await this.add(this.#removed);
      report("The picture is back.");
      element("discard", HTMLElement).focus();
    };
  }

  /** Shows the pictures of earlier visits. It gives whether there are any. */
  async open() {
    for (const painted of await storedPictures().catch(() => [])) this.#insert(painted);
    await this.#choose(this.#newest());
    return this.#items.size > 0;
  }

  /** Shows the picture whose address the page has, if there is one, and gives it. */
  async showAddressed() {
    const painted = this.#newest([...this.#items.keys()].filter((own) => linkTo(own) === location.href));
    if (painted) await this.#choose(painted);
    return painted;
  }

  #newest(pictures = [...this.#items.keys()]) {
    return pictures.sort((a, b) => b.time - a.time).at(0);
  }

  /** @param {Painted} painted */
  async add(painted) {
    await storePicture(painted).catch(() => {
      element("kept", HTMLElement).textContent = "This browser cannot keep them, so save any that you want.";
    });
    this.#insert(painted);
    this.#isBusy = false;
    await this.#choose(painted);
  }

  /** Gives the easel up to previews, or takes it back. @param {boolean} isBusy */
  setBusy(isBusy) {
    this.#isBusy = isBusy;
    return this.#choose(this.#chosen);
  }

  /** @param {Painted} painted */
  #insert(painted) {
    const url = URL.createObjectURL(painted.png);
    const { prompt, seed } = painted.values;
    const alt = [prompt || "A picture", seed && `seed ${seed}`].filter(Boolean).join(", ");
    const button = make("button", { type: "button" }, make("img", { loading: "lazy", src: url, alt }));
    button.onclick = async () => {
      await this.#choose(painted);
      if (!this.#isBusy) report(`Painted on ${new Date(painted.time).toLocaleString()}.`);
      element("result", HTMLElement).scrollIntoView({ block: "nearest" });
    };
    const older = [...this.#items].filter(([{ time }]) => time < painted.time);
    const [next] = older.sort(([a], [b]) => b.time - a.time);
    element("gallery", HTMLElement).insertBefore(make("li", {}, button), next?.[1].button.parentNode ?? null);
    this.#items.set(painted, { button, url });
  }

  /** @param {Painted | undefined} painted */
  async #choose(painted) {
    this.#chosen = painted;
    this.#restoreButton.hidden = true;
    const bitmap = this.#isBusy
      ? undefined
      : painted && (await createImageBitmap(painted.png).catch(() => undefined));
    if (painted !== this.#chosen) return;
    for (const [other, { button }] of this.#items) button.ariaCurrent = other === painted ? "true" : null;
    element("history", HTMLElement).hidden = !this.#items.size;
    element("shown", HTMLElement).hidden = !painted || this.#isBusy;
    element("caption", HTMLElement).replaceChildren(...(painted ? captionOf(painted) : []));
    const label = painted && (painted.values.prompt || "The picture");
    if (!this.#isBusy) showPicture(bitmap ?? this.#blankSize(), bitmap, label);
    bitmap?.close();
  }

  /** @param {Painted} painted */
  #save(painted) {
    const { seed } = painted.values;
    make("a", {
      href: this.#items.get(painted)?.url,
      download: seed ? `picture-${seed}.png` : "picture.png",
    }).click();
  }

  /** @param {Painted} painted */
  async #share(painted) {
    const lacking = Object.keys(painted.sources.files).length ? " It lacks the pictures that you gave." : "";
    try {
      await navigator.clipboard.writeText(linkTo(painted));
      report(`The link is copied.${lacking}`);
    } catch {
      report(`Copy this link: ${linkTo(painted)}${lacking}`);
    }
  }

  /** @param {Painted} painted */
  async #remove(painted) {
    const item = this.#items.get(painted);
    item?.button.parentElement?.remove();
    URL.revokeObjectURL(`${item?.url}`);
    this.#items.delete(painted);
    this.#removed = painted;
    await Promise.all([forgetPicture(painted).catch(() => {}), this.#choose(this.#newest())]);
    report("The picture is removed.");
    this.#restoreButton.hidden = false;
    this.#restoreButton.focus();
  }
}
