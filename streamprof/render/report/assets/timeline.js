// Live and reserved bytes over time, with steps, the peak and failed requests.

const FIXED_LAYERS = new Map([
  ["", ["--accent", "other live"]],
  ["preexisting", ["--older", "older than the recording"]],
]);

/** Colour, label, upper edge and own levels, from the back to the front. */
function timelineLayers({ min, max, parts }) {
  if (!parts.length)
    return [
      ["--range", "live at most", max, max],
      ["--accent", "live at least", min, min],
    ];
  let edge = max.map(() => 0);
  let series = 0;
  const layers = parts.map(([name, levels]) => {
    edge = edge.map((below, bucket) => below + levels[bucket]);
    return [...(FIXED_LAYERS.get(name) ?? [`--series-${series++ % 7}`, name]), edge, levels];
  });
  return layers.reverse();
}

function stairs(plot, bucket, levels, y) {
  const path = new Path2D();
  levels.forEach((level, number) => {
    path.lineTo(plot.x(number * bucket), y(level));
    path.lineTo(plot.x((number + 1) * bucket), y(level));
  });
  return path;
}

function drawSteps(plot, steps) {
  const shown = steps.filter(([t]) => plot.shows(t));
  const stride = Math.ceil(shown.length / 40);
  let labelled = -Infinity;
  shown
    .filter((_, position) => position % stride === 0)
    .forEach(([t, step]) => {
      const x = plot.x(t);
      plot.line(
        "--muted",
        x,
        plot.top,
        x,
        stride > 1 ? plot.top + 5 : plot.bottom,
        stride > 1 ? [] : [1, 3],
      );
      if (x - labelled > 80 && x < plot.right - 60)
        plot.text("--muted", `step ${step}`, (labelled = x) + 4, plot.top + 12);
    });
}

function drawFlags(plot, { peak, ooms }, y) {
  const flag = (t, words, height) => {
    const leftwards = plot.x(t) > plot.right - 130;
    plot.text(
      "--alert",
      words,
      plot.x(t) + (leftwards ? -7 : 7),
      height,
      leftwards ? "right" : "left",
      true,
    );
  };
  if (plot.shows(peak.t))
    flag(peak.t, `peak ${formatSize(peak.bytes)}`, Math.max(y(peak.bytes) - 5, plot.top + 26));
  const failed = ooms.find(({ t }) => plot.shows(t));
  if (failed) flag(failed.t, "out of memory", plot.bottom - 8);
}

function drawTimeline() {
  const { device } = state;
  const plot = new Plot("timeline", 4, 8);
  const reserved = device.reserved?.timeline;
  const top = Math.max(...device.timeline.max, ...(reserved?.max ?? []), 1) * 1.25;
  const y = (bytes) => plot.bottom - (bytes / top) * (plot.bottom - plot.top);
  const power = Math.max(Math.floor((Math.log2(top) - 1) / 10), 0);
  for (const [bytes, label] of roundTicks(
    0,
    top,
    5,
    1024 ** power,
    power ? `${"KMGTPE"[power - 1]}iB` : "B",
  )) {
    plot.line("--rule", PLOT_LEFT, y(bytes), plot.right, y(bytes));
    plot.text("--muted", label, PLOT_LEFT - 7, y(bytes) + 4, "right");
  }
  const layers = timelineLayers(device.timeline);
  plot.clipped(() => {
    for (const [colour, , edge] of layers) {
      plot.pen.fillStyle = plot.colour(colour);
      const path = stairs(plot, device.timeline.bucket, [...edge, 0], y);
      path.lineTo(plot.x(0), plot.bottom);
      plot.pen.fill(path);
    }
    if (reserved) {
      plot.pen.strokeStyle = plot.colour("--reserved");
      plot.pen.lineWidth = 1.5;
      plot.pen.stroke(stairs(plot, reserved.bucket, reserved.max, y));
      plot.pen.lineWidth = 1;
    }
    drawSteps(plot, device.steps);
    plot.markEvents(device);
    drawFlags(plot, device, y);
  });
  refill(
    byId("timeline-legend"),
    [...(reserved ? [["--reserved", "reserved"]] : []), ...layers].map(legendEntry),
  );
  return plot;
}

function timelineDetails(time) {
  const { timeline, reserved, steps } = state.device;
  const at = (curve, levels) =>
    formatSize(levels[Math.min(Math.floor(time / curve.bucket), levels.length - 1)]);
  const step = steps.findLast(([t]) => t <= time);
  const stepWords =
    step && (step[1] === step[2] ? `, step ${step[1]}` : `, steps ${step[1]} to ${step[2]}`);
  return [
    element("b", {}, moment(time) + (stepWords ?? "")),
    facts([
      ["reserved", reserved?.timeline && at(reserved.timeline, reserved.timeline.max)],
      ["live", timeline.parts.length > 0 && at(timeline, timeline.max)],
      ...timelineLayers(timeline).map(([, label, , levels]) => [label, at(timeline, levels)]),
    ]),
  ];
}
