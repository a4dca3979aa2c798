// Navigation and search.

const MOST_MATCHES = 40;

/** Changes the state and shows it. Across graphs, the selection follows its operations. */
function go(change) {
  const before = { graph: graph(), sheet: sheet(), node: sheet().nodes[state.node] };
  Object.assign(state, change);
  if (graph() !== before.graph && change.sheet === undefined) {
    const anchors = (before.node ? [before.node] : before.sheet.nodes).flatMap((node) => [node.name, ...node.operations.map(({ result }) => result)]);
    const place = anchors.map((name) => locate(graph(), name)).find(Boolean);
    Object.assign(state, { sheet: place?.sheet ?? 0, node: before.node && place ? place.node : null });
  }

  const isGraph = state.view === "imported" || state.view === "fused";
  for (const button of byId("views").children) button.setAttribute("aria-pressed", button.dataset.view === state.view);
  byId("step").hidden = state.view === "imported";
  byId("graph").hidden = !isGraph;
  byId("sheetless").hidden = isGraph;
  if (isGraph) showGraph();
  else fill(byId("sheetless"), {}, state.view === "memory" ? memoryView() : kernelTable());
  showDetails();
}

function reveal(name) {
  go(locate(graph(), name) ?? {});
}

/** The first of a node's words that holds the query. A layer's number matches the sheet that stands for it. */
function findIn(node, inSheet) {
  const { layer, rest } = splitName(state.query);
  if (layer !== null && !inSheet.layers.includes(layer)) return undefined;
  const weights = node.inputs.filter((name) => inSheet.weights.includes(name));
  const words = [
    node.name, ...node.operations.flatMap(({ result, op }) => [result, op]), ...weights,
    ...weights.map((name) => inSheet.types[name]), ...node.rules, node.launch?.kernel ?? "",
  ];
  return words.find((word) => word.toLowerCase().includes(rest));
}

function search() {
  go({ query: byId("search").value.trim().toLowerCase() });
  const matches = [];
  for (const [index, each] of graph().sheets.entries()) {
    for (const [number, node] of each.nodes.entries()) {
      const word = findIn(node, each);
      if (word !== undefined) matches.push({ word, node, title: each.title, place: { sheet: index, node: number } });
    }
  }
  matches.sort((a, b) => (b.place.sheet === state.sheet) - (a.place.sheet === state.sheet));
  const choose = (place) => {
    byId("matches").hidden = true;
    go({ view: state.view === "imported" ? "imported" : "fused", ...place });
  };
  const entry = ({ word, node, title, place }) =>
    html("button", { onclick: () => choose(place) }, code(shortName(word, node), word !== node.name && faint(" in ", shortName(node.name, node))), faint(title));
  fill(byId("matches"), {}, [
    matches.slice(0, MOST_MATCHES).map(entry),
    matches.length > MOST_MATCHES && html("p", { class: "faint" }, `and ${matches.length - MOST_MATCHES} more`),
    matches.length === 0 && html("p", { class: "faint" }, "Nothing matches."),
  ]);
  byId("matches").hidden = state.query === "";
}

function watchControls() {
  for (const button of byId("views").children) button.onclick = () => go({ view: button.dataset.view });
  byId("programs").onchange = (event) => go({ program: event.target.selectedIndex });
  byId("search").oninput = byId("search").onfocus = search;
  byId("search").onkeydown = (event) => event.key === "Enter" && state.query !== "" ? byId("matches").querySelector("button")?.click() : undefined;
  byId("theme").onclick = () => {
    const { style } = document.documentElement;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  };
  addEventListener("pointerdown", (event) => (byId("matches").hidden ||= !event.target.closest("#finder")));
  addEventListener("resize", () => go({}));
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    byId("search").focus();
  });
}

async function start() {
  data = JSON.parse(await unpack(byId("data").textContent));
  document.title = `${data.model} · Sinter`;
  byId("model").textContent = data.model;
  state.view = data.opening.imported ? "imported" : "fused";
  state.program = Math.max(0, data.programs.findIndex((each) => each.max_tokens === data.opening.max_tokens));
  const counts = graph().sheets.map((each) => each.layers.length);
  state.sheet = counts.indexOf(Math.max(...counts));
  fill(byId("programs"), {}, data.programs.map((each) => html("option", {}, each.title))).selectedIndex = state.program;
  watchControls();
  go({});
  watchCanvas();
  performance.mark("ready");
}

const started = start();
