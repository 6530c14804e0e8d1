// Charts the figures that `mod.rs` puts into the report. Every name in them is shown as text.

/**
 * @typedef {{ download: number, memory: number, flops: number, ms: number | null }} Costs
 * @typedef {Costs & { layer: string, fused: string[], kernel: string, shader: number, workgroups: number, moved: number }} Dispatch
 * @typedef {{ buffer: number, offset: number, bytes: number, first: number, last: number, input: string | null }} Lifetime
 */

/**
 * @typedef {object} Stage
 * @property {string} name
 * @property {string | null} size
 * @property {boolean} guided
 * @property {boolean} steered
 * @property {string} variant
 * @property {string | null} timed_on
 * @property {number} download
 * @property {number} weights
 * @property {number} activations
 * @property {number | null} streamed
 * @property {number} setup
 * @property {Dispatch[]} dispatches
 * @property {string[]} shaders
 * @property {number[]} buffers
 * @property {Lifetime[]} lifetimes
 */

/** @param {string} id */
const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @type {{ architecture: string, compiler: string, target: string, precision: string, stages: Stage[], adapters: [string, number][] }} */
const report = JSON.parse(`${byId("data").textContent}`);
const dispatchChoice = /** @type {HTMLSelectElement} */ (byId("choice"));

/** @type {[keyof Costs, string][]} */
const COLUMNS = [
  ["download", "Download"],
  ["memory", "Device memory"],
  ["flops", "Arithmetic"],
];
if (report.stages.some((stage) => stage.timed_on)) COLUMNS.push(["ms", "Time"]);

/** @param {string} tag @param {(Node | string)[]} children */
function make(tag, ...children) {
  const made = document.createElement(tag);
  for (const child of children) made.append(child);
  return made;
}

/** @param {number} amount @param {string} unit */
function spell(amount, unit) {
  const power = Math.min(Math.max(Math.floor(Math.log10(amount) / 3), 0), 4);
  return `${Number((amount / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T"][power]}${unit}`;
}

/** @param {keyof Costs} key @param {number} amount */
function spellCost(key, amount) {
  if (key === "ms") return `${Number(amount.toPrecision(3))} ms`;
  return spell(amount, key === "flops" ? "FLOP" : "B");
}

/** @param {Costs[]} parts @returns {Costs} */
function total(parts) {
  const sums = { download: 0, memory: 0, flops: 0, ms: 0 };
  for (const part of parts) {
    for (const [key] of COLUMNS) sums[key] += part[key] ?? 0;
  }
  return sums;
}

/** A row whose cells are bars, as long as their shares of a whole. @param {Node | string} name @param {Costs} costs @param {Costs} whole */
function costRow(name, costs, whole, depth = 0) {
  const heading = make("th", name);
  heading.style.paddingLeft = `${depth}rem`;
  const row = make("tr", heading);
  for (const [key] of COLUMNS) {
    const amount = costs[key] ?? 0;
    const percent = amount && (100 * amount) / (whole[key] ?? amount);
    const cell = make("td", amount ? `${spellCost(key, amount)} · ${percent.toFixed(0)}%` : "");
    cell.style.setProperty("--colour", `var(--${key})`);
    cell.style.setProperty("--share", `${percent}%`);
    row.append(cell);
  }
  return row;
}

/** @param {string} id @param {string} kind @param {HTMLElement[]} rows */
function fillTable(id, kind, rows) {
  const headings = [kind, ...COLUMNS.map(([, title]) => title)].map((title) => make("th", title));
  byId(id).replaceChildren(make("thead", make("tr", ...headings)), make("tbody", ...rows));
}

/** @param {Stage} stage @returns {Costs} */
const stageCosts = (stage) => ({
  ...total(stage.dispatches),
  download: stage.download,
  memory: stage.weights + stage.activations,
});

/**
 * The rows of some dispatches, one for each next segment of their layers' names. A row of several layers unfolds.
 * @param {Stage} stage @param {number[]} indices @param {number} known How many segments their names share. @param {number} depth
 * @returns {HTMLElement[]}
 */
function layerRows(stage, indices, known, depth) {
  /** @param {number} index */
  const segments = (index) => stage.dispatches[index].layer.split(".");
  /** @type {Map<string | undefined, number[]>} */
  const groups = new Map();
  for (const index of indices) {
    const members = groups.get(segments(index)[known]) ?? [];
    groups.set(segments(index)[known], members);
    members.push(index);
  }
  const whole = stageCosts(stage);
  const rows = [];
  // What is hoisted runs first whatever its layer, so a row takes its place from its last dispatch.
  for (const members of [...groups.values()].sort((a, b) => a[a.length - 1] - b[b.length - 1])) {
    const first = segments(members[0]);
    let shared = known;
    while (shared < first.length && members.every((index) => segments(index)[shared] === first[shared]))
      shared++;
    const button = make("button", first.slice(known, shared).join(".") || "itself");
    const row = costRow(button, total(members.map((index) => stage.dispatches[index])), whole, depth);
    row.dataset.depth = `${depth}`;
    if (members.every((index) => segments(index).length === shared)) {
      button.onclick = () => showDispatch(stage, members[0], true);
    } else {
      button.ariaExpanded = "false";
      button.onclick = () => {
        const unfolds = button.ariaExpanded === "false";
        button.ariaExpanded = `${unfolds}`;
        while (Number(row.nextElementSibling?.getAttribute("data-depth")) > depth)
          row.nextElementSibling?.remove();
        if (unfolds) row.after(...layerRows(stage, members, shared, depth + 1));
      };
    }
    rows.push(row);
  }
  return rows;
}

/** @param {Stage} stage */
function showLayers(stage) {
  byId("layers-title").textContent = `By layer, in ${stage.name}`;
  const size = stage.size ? ` at ${stage.size}` : "";
  const timing = stage.timed_on ? ` The times were measured on ${stage.timed_on}.` : "";
  const extras = [stage.guided && "guidance", stage.steered && "its ControlNets"]
    .filter(Boolean)
    .join(" and ");
  const streaming = stage.streamed
    ? ` With its weights streamed, the stage can run in ${spell(stage.streamed, "B")}.`
    : "";
  byId("layers-about").textContent =
    `These figures are of the variant ${stage.variant}${size}${extras && `, with ${extras}`}.${timing} A layer's memory is that of its weights.${streaming}`;
  const whole = stageCosts(stage);
  const none = total([]);
  const rest = { ...none, download: stage.download - total(stage.dispatches).download };
  fillTable("layers", "Layer", [
    ...layerRows(stage, [...stage.dispatches.keys()], 0, 0),
    costRow("Activations, which the layers share", { ...none, memory: stage.activations }, whole),
    ...(rest.download ? [costRow("Padding, tables, and other plans' weights", rest, whole)] : []),
  ]);
}

/** @param {string} tag @param {Record<string, number | string>} attributes */
function shape(tag, attributes) {
  const made = document.createElementNS(byId("lifetimes").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, `${value}`);
  return made;
}

/** @param {Stage} stage */
function showLifetimes(stage) {
  const { buffers, dispatches, setup } = stage;
  const chart = byId("lifetimes");
  chart.replaceChildren();
  const tops = [];
  let bytesInAll = 0;
  for (const bytes of buffers) {
    tops.push(bytesInAll);
    bytesInAll += bytes;
  }
  // Browsers lose the precision of coordinates as large as a buffer's bytes.
  const scale = 1000 / bytesInAll;
  chart.setAttribute("viewBox", `0 0 ${dispatches.length} 1000`);
  for (const { buffer, offset, bytes, first, last, input } of stage.lifetimes) {
    const place = {
      x: first,
      width: last + 1 - first,
      y: scale * (tops[buffer] + offset),
      height: scale * bytes,
    };
    const block = shape("rect", { ...place, class: input ? "input" : "", "data-writer": input ? "" : first });
    const title = shape("title", {});
    title.append(
      `${input ?? dispatches[first].layer}: ${spell(bytes, "B")}, from dispatch ${first + 1} to ${last + 1}`,
    );
    block.append(title);
    if (!input) block.addEventListener("click", () => showDispatch(stage, first, true));
    chart.append(block);
  }
  for (const top of tops)
    chart.append(shape("line", { x2: dispatches.length, y1: scale * top, y2: scale * top }));
  chart.append(shape("line", { x1: setup, x2: setup, y2: 1000 }));
  const once = setup
    ? ` The first ${setup} dispatches run once for a picture, and the rest at every step.`
    : "";
  byId("lifetimes-about").textContent =
    `${buffers.length} buffers take ${spell(bytesInAll, "B")}, for ${dispatches.length} dispatches. Inputs are blue.${once}`;
}

/** @param {Stage} stage @param {number} index @param {boolean} scrolls */
function showDispatch(stage, index, scrolls) {
  const dispatch = stage.dispatches[index];
  dispatchChoice.selectedIndex = index;
  const facts = {
    Layer: dispatch.layer,
    "Fused into it": dispatch.fused.join("\n") || "Nothing",
    Kernel: dispatch.kernel,
    Workgroups: `${dispatch.workgroups}`,
    Arithmetic: dispatch.flops && spellCost("flops", dispatch.flops),
    "Bytes bound": spell(dispatch.moved, "B"),
    Time: dispatch.ms && spellCost("ms", dispatch.ms),
  };
  byId("facts").replaceChildren();
  for (const [term, fact] of Object.entries(facts)) {
    if (fact) byId("facts").append(make("dt", term), make("dd", `${fact}`));
  }
  byId("wgsl").textContent = stage.shaders[dispatch.shader];
  for (const block of document.querySelectorAll("rect")) {
    block.classList.toggle("chosen", block.dataset.writer === `${index}`);
  }
  if (scrolls) byId("dispatch").scrollIntoView();
}

/** @param {Stage} chosen */
function showStage(chosen) {
  for (const [index, button] of byId("stages").querySelectorAll("button").entries()) {
    button.ariaPressed = `${report.stages[index] === chosen}`;
  }
  showLayers(chosen);
  showLifetimes(chosen);
  dispatchChoice.replaceChildren();
  for (const [index, { layer }] of chosen.dispatches.entries())
    dispatchChoice.append(new Option(`${index + 1}. ${layer}`));
  dispatchChoice.onchange = () => showDispatch(chosen, dispatchChoice.selectedIndex, false);
  showDispatch(chosen, 0, false);
}

function showReport() {
  const { architecture, compiler, target, precision, stages } = report;
  const adapters = report.adapters.map(([name, download]) => ({ ...total([]), name, download }));
  const whole = total([...stages.map(stageCosts), ...adapters]);
  document.title = architecture;
  byId("title").textContent = architecture;
  byId("about").textContent = `Compiled by ${compiler}, for the target ${target}, at ${precision}.`;
  const rows = [];
  for (const stage of stages) {
    const button = make("button", stage.name);
    button.onclick = () => showStage(stage);
    rows.push(costRow(button, stageCosts(stage), whole));
  }
  for (const adapter of adapters) rows.push(costRow(`The adapter ${adapter.name}`, adapter, whole));
  fillTable("stages", "Stage", [...rows, costRow("All stages", whole, whole)]);
  const [largest] = stages.toSorted((a, b) => b.download - a.download);
  showStage(stages.find((stage) => stage.timed_on) ?? largest);
}

showReport();
