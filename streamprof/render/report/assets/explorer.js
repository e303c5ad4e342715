// Zooming, hovering and pinning in the two linked plots.

const LEAST_DRAG = 6;
const plots = { timeline: null, flow: null };
let dragStart = null;

function windowCommand() {
  const { flowCommand, clock, lead, devices } = state.data;
  const time = (offset) =>
    (BigInt(lead) + BigInt(offset)).toString() + (clock === "point" ? "" : "ns");
  const window = state.times
    ? ` --since ${time(Math.floor(state.times[0]))} --until ${time(Math.ceil(state.times[1]))}`
    : "";
  return `${flowCommand}${window}${devices.length > 1 ? ` --device ${shellWord(state.device.name)}` : ""} -o flow.svg`;
}

function renderExplorer() {
  const { device, data } = state;
  byId("explorer").hidden = !device;
  if (!device) return;
  plots.timeline = drawTimeline();
  plots.flow = new FlowPlot().draw();
  const { chunks, folded } = device.flow;
  const [from, to] = timeWindow();
  const coarse = device.timeline.bucket > 1 && (to - from) / device.timeline.bucket < 100;
  byId("folded").hidden = !folded && !coarse;
  byId("folded-words").textContent = present([
    folded > 0 &&
      `The ${formatCount(chunks.length)} chunks of greatest area are exact; ${formatCount(folded)} more are folded into grey, where search cannot find them.`,
    coarse && `The timeline's buckets are ${formatTime(device.timeline.bucket, data.clock)} wide.`,
  ]).join(" ");
  byId("window-command").textContent = windowCommand();
  byId("matches").textContent = state.search
    ? `${formatCount(chunks.filter(matchesSearch).length)} of ${plural(chunks.length, "drawn tensor")}`
    : "";
  byId("reset").disabled = !state.times && !state.heights;
}

function pin(chunk) {
  state.pinned = chunk ?? null;
  byId("pinned").hidden = !chunk;
  refill(byId("pinned"), chunk && chunkDetails(chunk, false));
  renderExplorer();
}

/** A range of that width, moved to lie inside the whole; null if it covers the whole. */
function inside(from, width, whole) {
  if (width >= whole) return null;
  const start = Math.min(Math.max(from, 0), whole - width);
  return [start, start + width];
}

function zoomTo(from, width) {
  state.times = inside(from, Math.max(width, 2), wholeSpan());
  renderExplorer();
}

function resetZoom() {
  state.times = state.heights = null;
  renderExplorer();
}

function pointerPlace(event) {
  const frame = byId("plots").getBoundingClientRect();
  const y = Math.min(Math.max(event.clientY - frame.top, 0), frame.height);
  const x = Math.min(Math.max(event.clientX - frame.left, PLOT_LEFT), plots.flow.right);
  return {
    x,
    y,
    flowY: y - byId("timeline").clientHeight,
    outside: event.clientX - frame.left < PLOT_LEFT,
  };
}

/** A drag in the flow that has some height zooms the addresses too. */
const dragsAddresses = (from, to) =>
  from.flowY >= 0 && to.flowY >= 0 && Math.abs(from.y - to.y) > 4 * LEAST_DRAG;

function showSelection(from, to) {
  const [top, height] = dragsAddresses(from, to)
    ? [Math.min(from.y, to.y), Math.abs(from.y - to.y)]
    : [0, byId("plots").clientHeight - 22];
  const sides = { left: Math.min(from.x, to.x), width: Math.abs(from.x - to.x), top, height };
  for (const [side, pixels] of Object.entries(sides)) byId("selection").style[side] = `${pixels}px`;
  byId("selection").hidden = sides.width < LEAST_DRAG;
}

function onPointerMove(event) {
  const place = pointerPlace(event);
  hideTooltip();
  if (dragStart) return showSelection(dragStart, place);
  if (place.outside) return;
  if (place.flowY < 0) return showTooltip(event, timelineDetails(plots.timeline.time(place.x)));
  const chunk = plots.flow.chunkAt(place.x, place.flowY);
  if (chunk) showTooltip(event, chunkDetails(chunk, true));
}

function endDrag() {
  dragStart = null;
  byId("selection").hidden = true;
}

function onPointerUp(event) {
  const [from, to, { flow }] = [dragStart, pointerPlace(event), plots];
  endDrag();
  if (!from) return;
  if (Math.abs(from.x - to.x) < LEAST_DRAG)
    return pin(to.flowY >= 0 && !to.outside ? flow.chunkAt(to.x, to.flowY) : null);
  if (dragsAddresses(from, to)) {
    const low = flow.height(Math.max(from.flowY, to.flowY));
    const height = Math.max(
      flow.height(Math.min(from.flowY, to.flowY)) - low,
      16 * flow.flow.scale,
    );
    state.heights = inside(low, height, AXIS_HEIGHT);
  }
  const start = flow.time(Math.min(from.x, to.x));
  zoomTo(start, flow.time(Math.max(from.x, to.x)) - start);
}

/** Goes through the visible tensors that match the search, from the greatest area down. */
function pinNeighbour(direction) {
  const chunks = plots.flow.visibleChunks().filter(matchesSearch);
  const current = chunks.findIndex(
    ({ from, address, y }) =>
      from === state.pinned?.from &&
      (address ? address === state.pinned.address : y === state.pinned.y),
  );
  pin(chunks.at((Math.max(current, direction < 0 ? 0 : -1) + direction) % chunks.length));
}

function onKey(event) {
  const [from, to] = timeWindow();
  const width = to - from;
  const zoomIn = () => zoomTo(from + width / 4, width / 2);
  const action = {
    "+": zoomIn,
    "=": zoomIn,
    "-": () => zoomTo(from - width / 2, width * 2),
    ArrowLeft: () => zoomTo(from - width / 5, width),
    ArrowRight: () => zoomTo(from + width / 5, width),
    0: resetZoom,
    n: () => pinNeighbour(1),
    p: () => pinNeighbour(-1),
    Escape: () => pin(null),
  }[event.key];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  hideTooltip();
  action();
}

function wireExplorer() {
  const area = byId("plots");
  area.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    dragStart = pointerPlace(event);
    area.setPointerCapture(event.pointerId);
  });
  area.addEventListener("pointermove", onPointerMove);
  area.addEventListener("pointerup", onPointerUp);
  area.addEventListener("pointercancel", endDrag);
  area.addEventListener("pointerleave", hideTooltip);
  area.addEventListener("dblclick", resetZoom);
  area.addEventListener("keydown", onKey);
  byId("reset").addEventListener("click", resetZoom);
  byId("to-peak").addEventListener("click", () => {
    const width = (timeWindow()[1] - timeWindow()[0]) / 5;
    zoomTo(state.device.peak.t - width / 2, width);
  });
  addEventListener("resize", renderExplorer);
}
