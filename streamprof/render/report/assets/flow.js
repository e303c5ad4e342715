// Each tensor by address and time.

const GAP_HEIGHT = 7;
const LEAST_SIDE = 1;

class FlowPlot extends Plot {
  constructor() {
    super("flow", 0, 22);
    [this.low, this.high] = heightWindow();
    this.flow = state.device.flow;
  }

  y(height) {
    const y =
      this.bottom - ((height - this.low) / (this.high - this.low)) * (this.bottom - this.top);
    return Math.min(Math.max(y, this.top - 4), this.bottom + 4);
  }

  height(y) {
    return this.low + ((this.bottom - y) / (this.bottom - this.top)) * (this.high - this.low);
  }

  box({ start, end, y, size }) {
    const [left, bottom] = [this.x(start), this.y(y)];
    const height = Math.max(bottom - this.y(y + size * this.flow.scale), LEAST_SIDE);
    return [left, bottom - height, Math.max(this.x(end) - left, LEAST_SIDE), height];
  }

  visibleChunks() {
    const { chunks, scale } = this.flow;
    return chunks.filter(
      (chunk) =>
        this.shows(chunk.start, chunk.end) &&
        chunk.y <= this.high &&
        chunk.y + chunk.size * scale >= this.low,
    );
  }

  /** The one on top, or failing that one that is very near. */
  chunkAt(x, y) {
    const chunks = this.visibleChunks();
    const within = (slack) => (chunk) => {
      const [left, top, width, height] = this.box(chunk);
      return (
        x >= left - slack &&
        x <= left + width + slack &&
        y >= top - slack &&
        y <= top + height + slack
      );
    };
    return chunks.findLast(within(0)) ?? chunks.findLast(within(3));
  }

  drawAddresses() {
    const { bands, scale } = this.flow;
    const step =
      2n ** BigInt(Math.max(Math.ceil(Math.log2((this.high - this.low) / scale / 12)), 0));
    let labelled = Infinity;
    for (const [bottom, start, size, packed] of bands) {
      const low = BigInt(start);
      const first = low + BigInt(Math.floor(Math.max((this.low - bottom) / scale, 0)));
      const addresses = [low];
      for (
        let address = (first / step + 1n) * step;
        address < low + BigInt(size) && addresses.length < 30;
        address += step
      )
        addresses.push(address);
      for (const address of addresses) {
        const y = this.y(bottom + Number(address - low) * scale);
        if (y > this.bottom + 1 || y < this.top + 6 || labelled - y < 22) continue;
        this.line("--muted", PLOT_LEFT - 4, y, PLOT_LEFT, y);
        this.text(
          "--muted",
          packed ? `+${formatSize(Number(address))}` : `0x${address.toString(16)}`,
          PLOT_LEFT - 7,
          (labelled = y) + 3,
          "right",
        );
      }
    }
  }

  drawDensity({ bucket, rowBytes, rows, levels }) {
    rows.forEach((y, row) => {
      for (const { 0: run, index } of levels[row].matchAll(/([1-8])\1*/g)) {
        this.pen.globalAlpha = (0.1 + run[0] / 12) * (state.search ? 0.3 : 1);
        this.fill(
          "--folded",
          ...this.box({
            start: index * bucket,
            end: (index + run.length) * bucket,
            y,
            size: rowBytes,
          }),
        );
      }
    });
    this.pen.globalAlpha = 1;
  }

  drawChunk(chunk) {
    const [x, y, width, height] = this.box(chunk);
    const shade = state.data.shadeLimits.filter((limit) => chunk.end - chunk.start >= limit).length;
    const found = state.search && matchesSearch(chunk);
    this.pen.globalAlpha = state.search && !found ? 0.15 : chunk.view ? 0.6 : 1;
    const edge = width > 4 && height > 3 ? 0.7 : 0;
    this.fill(found ? "--match" : `--shade-${shade}`, x, y + edge, width - edge, height - edge);
    if (height >= 13 && width >= 70 && chunk.name && !chunk.view) {
      const words = `${chunk.name}, ${formatSize(chunk.size)}`;
      const room = Math.floor((width - 12) / 6.6);
      const label = words.length > room ? `${words.slice(0, room - 1)}…` : words;
      this.text(
        shade > 2 || found ? "#fff" : "#1c2330",
        label,
        Math.max(x, PLOT_LEFT) + 4,
        y + height / 2 + 4,
      );
    }
    this.pen.globalAlpha = 1;
  }

  drawGaps() {
    let labelled = Infinity;
    for (const [top, size] of this.flow.gaps) {
      const y = this.y(top - GAP_HEIGHT / 2);
      this.line("--muted", PLOT_LEFT, y, this.right, y, [2, 3]);
      const words = size >= 2 ** 64 ? "packed layout above" : `gap of ${formatSize(size)}`;
      if (labelled - y > 13)
        this.text(
          "--muted",
          words,
          this.right - 5,
          Math.max((labelled = y) + 4, y < this.top ? y : 10),
          "right",
          true,
        );
    }
  }

  draw() {
    const { flow } = this;
    for (const [x, label] of this.timeTicks()) {
      this.line("--rule", x, this.top, x, this.bottom + 4);
      this.text("--muted", label, x, this.bottom + 16, x > this.right - 30 ? "right" : "center");
    }
    this.drawAddresses();
    this.clipped(() => {
      for (const [start, end, y, size] of flow.segments)
        this.fill("--segment", ...this.box({ start, end, y, size }));
      flow.density.forEach((density) => this.drawDensity(density));
      this.visibleChunks().forEach((chunk) => this.drawChunk(chunk));
      this.drawGaps();
      this.markEvents(state.device);
      if (state.pinned) {
        this.pen.strokeStyle = this.colour("--ink");
        this.pen.lineWidth = 2;
        this.pen.strokeRect(...this.box(state.pinned));
      }
    });
    refill(byId("flow-legend"), flowLegend(flow));
    return this;
  }
}

function flowLegend(flow) {
  const limits = state.data.shadeLimits.map((limit) =>
    formatTime(limit, state.data.clock).replace(/\.0+ /, " "),
  );
  const entries = [...limits.map((limit) => `< ${limit}`), `≥ ${limits.at(-1)}`].map(
    (label, shade) => [`--shade-${shade}`, label],
  );
  if (flow.density.length) entries.push(["--folded", "folded chunks"]);
  if (flow.segments.length) entries.push(["--segment", "reserved segment"]);
  const remarks = [
    flow.bands.some((band) => band[3]) &&
      "Packed layout: tensors without an address have places of our choosing.",
    flow.unmarkedGaps > 0 && `${plural(flow.unmarkedGaps, "smaller gap")} closed without a mark.`,
  ];
  return [
    element("span", {}, "lifetime"),
    entries.map(legendEntry),
    present(remarks).map((words) => element("span", {}, words)),
  ];
}

/** A tooltip has room for the most telling frames only. */
function stackDetails(stack, brief) {
  const all = state.data.stacks[stack] ?? [];
  const telling =
    [all.filter((frame) => frame.user), all.filter((frame) => !frame.native), all].find(
      (frames) => frames.length,
    ) ?? [];
  const frames = brief ? telling.slice(0, 6) : all;
  const lines = frames.map((frame) =>
    element(
      "div",
      { class: !frame.user && "other" },
      brief ? briefLine(frame.label).replace(/(?<=^.{160}).+/, "…") : frame.label,
    ),
  );
  const rest = all.length - frames.length;
  return (
    lines.length > 0 &&
    element(
      "div",
      { class: "frames" },
      lines,
      rest > 0 && element("div", { class: "other" }, `and ${plural(rest, "more frame")}`),
    )
  );
}

function chunkDetails(chunk, brief) {
  const exact = (offset) => (BigInt(state.data.start) + BigInt(offset)).toString();
  const lifetime = `${formatTime(chunk.end - chunk.start, state.data.clock)}, from ${moment(chunk.start)}`;
  const shape = chunk.layout
    .replace(/\(-?\d+\)/g, "")
    .replace(
      /^\{(\S*) ?(.*)\}$/,
      (_, dims, dtype) => `[${dims.replaceAll(",", ", ")}] ${dtype.toLowerCase()}`,
    );
  return [
    element("b", {}, chunk.name || "(unnamed)"),
    facts([
      [
        "size",
        `${formatSize(chunk.size)} (${formatCount(chunk.size)} bytes)${chunk.view ? ", a view" : ""}`,
      ],
      ["shape", shape],
      ["lifetime", chunk.live ? `${lifetime}, still live` : lifetime],
      ["t", `${exact(chunk.from)} to ${exact(chunk.to)}`],
      ["address", chunk.address],
      ["category", chunk.category],
      ["scope", chunk.scope],
      ["stack", stackDetails(chunk.stack, brief)],
    ]),
  ];
}
