// What the two plots share: a sharp canvas, the theme's colours and the time axis.

const PLOT_LEFT = 128;

class Plot {
  constructor(id, top, below) {
    const canvas = byId(id);
    this.pen = canvas.getContext("2d");
    [canvas.width, canvas.height] = [canvas.clientWidth, canvas.clientHeight].map((side) =>
      Math.round(side * devicePixelRatio),
    );
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.pen.font = "11px system-ui, sans-serif";
    this.top = top;
    this.bottom = canvas.clientHeight - below;
    this.right = canvas.clientWidth - 1;
    this.theme = getComputedStyle(document.documentElement);
    this.colours = new Map();
    [this.from, this.to] = timeWindow();
    this.fill("--panel", PLOT_LEFT, top, this.right - PLOT_LEFT, this.bottom - top);
  }

  colour(name) {
    if (!this.colours.has(name)) this.colours.set(name, this.theme.getPropertyValue(name) || name);
    return this.colours.get(name);
  }

  /** Clamped to just outside the plot, as a canvas loses precision far away. */
  x(time) {
    const x = PLOT_LEFT + ((time - this.from) / (this.to - this.from)) * (this.right - PLOT_LEFT);
    return Math.min(Math.max(x, PLOT_LEFT - 4), this.right + 4);
  }

  time(x) {
    return this.from + ((x - PLOT_LEFT) / (this.right - PLOT_LEFT)) * (this.to - this.from);
  }

  shows(start, end = start) {
    return end >= this.from && start <= this.to;
  }

  fill(colour, x, y, width, height) {
    this.pen.fillStyle = this.colour(colour);
    this.pen.fillRect(x, y, width, height);
  }

  line(colour, x1, y1, x2, y2, dash = []) {
    const { pen } = this;
    pen.strokeStyle = this.colour(colour);
    pen.setLineDash(dash);
    pen.beginPath();
    pen.moveTo(Math.round(x1) + 0.5, Math.round(y1) + 0.5);
    pen.lineTo(Math.round(x2) + 0.5, Math.round(y2) + 0.5);
    pen.stroke();
    pen.setLineDash([]);
  }

  text(colour, words, x, y, align = "left", backed = false) {
    const width = this.pen.measureText(words).width;
    if (backed) this.fill("--card", (align === "right" ? x - width : x) - 3, y - 10, width + 6, 13);
    this.pen.fillStyle = this.colour(colour);
    this.pen.textAlign = align;
    this.pen.fillText(words, x, y);
  }

  clipped(draw) {
    const { pen } = this;
    pen.save();
    pen.beginPath();
    pen.rect(PLOT_LEFT, this.top, this.right - PLOT_LEFT + 1, this.bottom - this.top);
    pen.clip();
    draw();
    pen.restore();
  }

  timeTicks() {
    const { clock, lead } = state.data;
    const [unit, scale] = clock === "point" ? ["", 1] : timeUnit(lead + this.to);
    const count = Math.max((this.right - PLOT_LEFT) / 110, 2);
    return roundTicks(lead + this.from, lead + this.to, count, scale, unit).map(([t, label]) => [
      this.x(t - lead),
      label,
    ]);
  }

  markEvents({ peak, ooms }) {
    for (const [{ t }, dash] of [[peak, [4, 3]], ...ooms.map((oom) => [oom, []])]) {
      if (this.shows(t)) this.line("--alert", this.x(t), this.top, this.x(t), this.bottom, dash);
    }
  }
}
