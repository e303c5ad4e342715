// The data, and what the user has chosen. The choices outlast a live update of the data.

const AXIS_HEIGHT = 420;

const state = {
  data: null,
  device: null,
  deviceName: null,
  times: null, // the zoom, as offsets from the start; null for everything
  heights: null, // likewise, on the address axis
  search: "",
  pinned: null,
  flameBy: null,
  flamePath: [],
  allFrames: false,
};

function unpack(data) {
  const text = (index) => data.texts[index];
  const userLines = new Map();
  for (const [id, frames] of Object.entries(data.stacks)) {
    data.stacks[id] = frames.map(([label, origin]) => ({
      label: text(label),
      user: origin === "u",
      native: origin === "n",
    }));
    userLines.set(
      id,
      data.stacks[id]
        .filter((frame) => frame.user)
        .map((frame) => frame.label)
        .join("\n"),
    );
  }
  const searchable = (stack, ...words) => [...words, userLines.get(stack)].join("\n").toLowerCase();
  for (const { flow, peak } of data.devices) {
    flow.chunks = flow.chunks.map(([from, to, y, size, ...rest]) => {
      const [name, scope, layout, category] = rest.slice(0, 4).map(text);
      const [address, stack, live, view] = rest.slice(4);
      const words = searchable(stack, name, scope, category);
      return {
        from,
        to,
        start: Number(from),
        end: Number(to),
        y,
        size,
        name,
        scope,
        layout,
        category,
        address,
        stack,
        live,
        view,
        words,
      };
    });
    peak.groups = peak.groups.map((group) => {
      const [name, scope, category, line] = group.slice(0, 4).map(text);
      const [stack, bytes, count] = group.slice(4);
      return {
        name,
        scope,
        category,
        line,
        stack,
        bytes,
        count,
        words: searchable(stack, name, scope, category, line),
      };
    });
  }
  return data;
}

const matchesSearch = (item) => item.words.includes(state.search);
const wholeSpan = () => Math.max(state.data.span, 1);
const timeWindow = () => state.times ?? [0, wholeSpan()];
const heightWindow = () => state.heights ?? [0, AXIS_HEIGHT];

function moment(offset) {
  const { clock, lead } = state.data;
  return clock === "point" ? `point ${Math.round(lead + offset)}` : formatTime(lead + offset);
}
