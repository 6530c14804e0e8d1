// Takes a picture of any size through a stage of one size, a tile at a time, as `runtime/src/sampling/tiles.rs` does.

/** @import { Settings } from "../diffc.js" */
/** @import { Call } from "./call.js" */
/** @import { Tiles } from "./format.js" */
/** @import { Stages } from "./stages.js" */
import { damagedRecipe, refuse } from "./errors.js";
import { pictureTensor, toPixels } from "./picture-input.js";
import { toImageData, zeros } from "./tensors.js";

const LONGEST_SIDE = 16_384;

/** Where each tile starts along a side, and the pixels that it gives. @param {number} side @param {number} tile @param {number} margin */
function spansOf(side, tile, margin) {
  const lastStart = Math.max(0, side - tile);
  const spans = [];
  for (let from = 0; from < side; ) {
    const start = Math.min(Math.max(0, from - margin), lastStart);
    const to = start === lastStart ? side : start + tile - margin;
    spans.push({ start, from, to });
    from = to;
  }
  return spans;
}

/** @param {Stages} stages @param {Tiles} tiles @param {ImageData | ImageBitmap} image @param {Settings} settings @param {Call} call */
export async function paintTiles(stages, tiles, image, { onStep }, call) {
  const { scale, margin, multiple } = tiles;
  const stage = stages.artifact.recipeStage(tiles.stage);
  const [size] = stage.sizes;
  const [, channels, rows, columns] = size.inputs.find(({ name }) => name === tiles.input)?.shape ?? [];
  const hasMiddle = margin?.[0] >= 0 && margin[1] >= 0 && columns > 2 * margin[0] && rows > 2 * margin[1];
  if (!hasMiddle || !(multiple >= 1 && multiple <= rows && scale >= 1)) {
    damagedRecipe("has tiles that do not fit their stage");
  }
  const { width, height } = image;
  const needed = scale * Math.max(width, height);
  if (needed > LONGEST_SIDE) {
    const message = `A picture of ${width}x${height} would get a side of ${needed} pixels. Give a smaller one.`;
    refuse(message, { setting: "image", limit: LONGEST_SIDE, needed });
  }

  const rgba = await toPixels(image, image);
  const result = new ImageData(
    new Uint8ClampedArray(4 * width * height * scale ** 2),
    width * scale,
    height * scale,
  );
  /** @param {number} side */
  const padded = (side) => Math.ceil(side / multiple) * multiple;
  /** The picture is mirrored up to its multiple. @param {number} at @param {number} side */
  const mirrored = (at, side) => (at < side ? at : Math.max(0, 2 * side - 2 - at));
  const across = spansOf(padded(width), columns, margin[0]);
  const down = spansOf(padded(height), rows, margin[1]);
  let step = 0;
  for (const row of down) {
    for (const column of across) {
      const cut = new Uint8ClampedArray(4 * rows * columns);
      const outside = zeros([1, 1, rows, columns]);
      for (let place = 0; place < rows * columns; place++) {
        const [x, y] = [column.start + (place % columns), row.start + Math.floor(place / columns)];
        const pixel = mirrored(y, height) * width + mirrored(x, width);
        if (x < padded(width) && y < padded(height))
          cut.set(rgba.subarray(4 * pixel, 4 * pixel + 4), 4 * place);
        else outside.data[place] = 1;
      }
      const { shape, data } = pictureTensor(cut, channels, { width: columns, height: rows });
      const inputs = new Map([
        [tiles.input, { shape, data: data.map((value) => value / 2 + 0.5) }],
        [tiles.outside, outside],
      ]);
      const output = (await stages.run(stage, size, inputs, call)).get(tiles.output);
      const planes = output?.data.map((value) => 2 * value - 1) ?? damagedRecipe("names an unknown port");
      const tile = toImageData(planes, { width: columns * scale, height: rows * scale });
      paste(tile, result, scale, column, row);
      onStep?.({ step: ++step, steps: across.length * down.length, preview: result });
    }
  }
  return result;
}

/**
 * Copies what a tile gives into the result.
 * @typedef {ReturnType<typeof spansOf>[number]} Span
 * @param {ImageData} tile @param {ImageData} result @param {number} scale @param {Span} column @param {Span} row
 */
function paste(tile, result, scale, column, row) {
  const length = Math.min(column.to * scale, result.width) - column.from * scale;
  for (let y = row.from * scale; y < Math.min(row.to * scale, result.height) && length > 0; y++) {
    const first = (y - row.start * scale) * tile.width + (column.from - column.start) * scale;
    result.data.set(
      tile.data.subarray(4 * first, 4 * (first + length)),
      4 * (y * result.width + column.from * scale),
    );
  }
}
