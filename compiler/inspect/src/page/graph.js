// The drawing of one sheet: pan, zoom, selection and the profile on top.

const camera = { x: 0, y: 0, scale: 1 };

function showGraph() {
  const chips = graph().sheets.map((each, index) => {
    const devices = [...new Set(each.nodes.map((node) => node.device))].sort();
    // The count comes first, since a long list of layers is cut short.
    const title = each.title.replace(/^layers (.*) \(×(\d+)\)$/, "$2 layers: $1");
    const attributes = { "aria-pressed": index === state.sheet, title: each.title, onclick: () => go({ sheet: index, node: null }) };
    return html("button", attributes, devices.map((device) => swatch(colour(device))), title);
  });
  fill(byId("sheets"), {}, chips);
  byId("sheets").children[state.sheet].scrollIntoView({ block: "nearest" });

  const isFused = state.view === "fused";
  fill(byId("legend"), {}, [
    data.devices.map((_, device) => deviceTag(device)),
    isFused && html("span", {}, html("span", { style: "color:#e09100" }, "● "), "a merge was refused"),
    data.devices.length > 1 && html("span", {}, html("span", { style: "color:#e09100" }, "╌╌ "), "between devices"),
    isFused && profiledPhase() && html("span", {}, swatch("var(--heat)"), "time of one launch"),
  ]);

  const drawing = byId("drawing");
  if (drawing.sheet !== sheet()) {
    drawing.sheet = sheet();
    drawing.innerHTML = sheet().svg;
    layProfileOver();
    fit();
  }
  for (const box of drawing.querySelectorAll(".node")) {
    const index = Number(box.dataset.node);
    box.classList.toggle("selected", index === state.node);
    box.classList.toggle("unmatched", state.query !== "" && !findIn(sheet().nodes[index], sheet()));
  }
  for (const edge of drawing.querySelectorAll(".edge")) {
    edge.classList.toggle("selected", edge.dataset.ends.split(" ").includes(String(state.node)));
  }
}

function layProfileOver() {
  const times = sheet().nodes.map((node) => timeOf(node.launch)?.mean_us);
  const longest = Math.max(...times.map((time) => time ?? 0), 1e-3);
  for (const box of byId("drawing").querySelectorAll(".node")) {
    const time = times[box.dataset.node];
    if (time === undefined) continue;
    const [width, height] = ["width", "height"].map((side) => box.querySelector("rect")[side].baseVal.value);
    box.append(
      svg("rect", { class: "heat", x: 5, y: height - 4.5, height: 2.5, rx: 1.5, width: Math.max(2, ((width - 10) * time) / longest) }),
      svg("text", { class: "heat", x: width - 8, y: 17 }, timeText(time)),
    );
  }
}

function moveCamera(change) {
  Object.assign(camera, change);
  byId("drawing").setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
}

function fit() {
  const { width, height } = byId("canvas").getBoundingClientRect();
  const scale = Math.max(0.1, Math.min(1.2, (width - 28) / sheet().width, (height - 30) / sheet().height));
  moveCamera({ scale, x: (width - scale * sheet().width) / 2, y: 8 + (height - scale * sheet().height) / 2 });
}

/** Keeps the point at `x` and `y` of the canvas in its place. */
function zoom(factor, x = byId("canvas").clientWidth / 2, y = byId("canvas").clientHeight / 2) {
  const scale = Math.min(5, Math.max(0.1, camera.scale * factor));
  const growth = scale / camera.scale;
  moveCamera({ scale, x: x - (x - camera.x) * growth, y: y - (y - camera.y) * growth });
}

function watchCanvas() {
  const canvas = byId("canvas");
  let drag = null;
  canvas.onpointerdown = (event) => {
    drag = { x: event.clientX - camera.x, y: event.clientY - camera.y, travel: 0, box: event.target.closest(".node") };
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (!drag) return;
    const [x, y] = [event.clientX - drag.x, event.clientY - drag.y];
    drag.travel += Math.hypot(x - camera.x, y - camera.y);
    moveCamera({ x, y });
  };
  canvas.onpointerup = () => {
    if (drag?.travel < 5) go({ node: drag.box ? Number(drag.box.dataset.node) : null });
    drag = null;
  };
  canvas.onpointercancel = () => (drag = null);
  canvas.onwheel = (event) => {
    event.preventDefault();
    const { left, top } = canvas.getBoundingClientRect();
    zoom(Math.exp(-event.deltaY / (event.deltaMode ? 15 : 500)), event.clientX - left, event.clientY - top);
  };
  byId("in").onclick = () => zoom(1.25);
  byId("out").onclick = () => zoom(0.8);
  byId("fit").onclick = fit;
  new ResizeObserver(() => byId("graph").hidden || fit()).observe(canvas);
}
