// What every part of the page uses. Names enter the document only as text nodes.

let data;
const state = { view: "fused", program: 0, sheet: 0, node: null, query: "", wholeStep: false, toScale: false };

const byId = (id) => document.getElementById(id);
const program = () => data.programs[state.program];
const graph = () => (state.view === "imported" ? data.imported : program());
const sheet = () => graph().sheets[state.sheet];
const colour = (device) => data.colours[device] ?? "#8a93a3";
const swatch = (fill) => html("span", { class: "swatch", style: `background:${fill}` });
const deviceTag = (device) => html("span", {}, swatch(colour(device)), data.devices[device].name);
const faint = (...text) => html("span", { class: "faint" }, text);
const code = (...text) => html("code", {}, text);
const row = (...cells) => html("div", { class: "row" }, cells.map((cell) => html("span", {}, cell)));
const link = (text, onclick) => html("button", { class: "link", onclick }, text);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS(byId("canvas").namespaceURI, tag), attributes, children);

/** Replaces an element's children, leaving out null and false. A function becomes a handler. */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else element.setAttribute(name, value);
  }
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
}

function bytesText(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const size = bytes / 1024 ** power;
  return `${size.toFixed(power && size < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function timeText(microseconds) {
  const [time, unit] = microseconds < 1000 ? [microseconds, "µs"] : [microseconds / 1000, "ms"];
  return `${time.toFixed(time < 100 ? 1 : 0)} ${unit}`;
}

/** `blk.7.attn_q` as its layer and the rest. A sheet shows one layer for all that are like it. */
function splitName(name) {
  const parts = /^[^.]*\.(\d+)\.(.*)$/s.exec(name);
  return parts ? { layer: Number(parts[1]), rest: parts[2] } : { layer: null, rest: name };
}

function shortName(name, node) {
  const { layer, rest } = splitName(name);
  return layer === node.layer ? rest : name;
}

/** The sheet and the node of a graph that yield a value, or its like in an identical layer. */
function locate(inGraph, name) {
  const { layer, rest } = splitName(name);
  const isSame = (result) => result === name;
  const isLike = (result, each) => each.layers.includes(layer) && splitName(result).rest === rest;
  for (const test of [isSame, isLike]) {
    for (const [index, each] of inGraph.sheets.entries()) {
      const node = each.nodes.findIndex((node) => node.operations.some(({ result }) => test(result, each)));
      if (node >= 0) return { sheet: index, node };
    }
  }
  return null;
}

/** The phase of the profile that the present program ran. */
function profiledPhase() {
  const runner = (phase) => data.programs.find((each) => each.max_tokens >= phase.tokens / phase.steps);
  return Object.values(data.profile ?? {}).find((phase) => runner(phase) === program());
}

function timeOf(launch) {
  return launch && profiledPhase()?.kernels.find((time) => time.device === launch.device && time.kernel === launch.kernel);
}
