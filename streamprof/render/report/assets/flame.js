// The peak as a flame graph, outermost at the top. A click widens a node to the full width.

const FLAME_ROW = 24;
const LEAST_FLAME_SHARE = 0.002;
const MAX_FLAME_DEPTH = 60;

function flamePathOf(group) {
  const leaf = group.name || "(unnamed)";
  let path = group.scope ? group.scope.split("/") : [];
  if (state.flameBy === "stack") {
    const all = state.data.stacks[group.stack] ?? [];
    const frames = state.allFrames
      ? all
      : all.filter((frame) => frame.user || frame.label === group.line);
    path = frames.length
      ? frames.map((frame) => frame.label).reverse()
      : [group.line || "(no stack)"];
  }
  path = path.slice(0, MAX_FLAME_DEPTH);
  return path.includes(leaf) ? path : [...path, leaf];
}

function flameTree(groups) {
  const newNode = (path) => ({ path, bytes: 0, count: 0, found: false, children: new Map() });
  const root = newNode([]);
  for (const group of groups) {
    const nodes = [root];
    for (const label of flamePathOf(group)) {
      const parent = nodes.at(-1);
      if (!parent.children.has(label)) parent.children.set(label, newNode([...parent.path, label]));
      nodes.push(parent.children.get(label));
    }
    for (const node of nodes) {
      node.bytes += group.bytes;
      node.count += group.count;
      node.found ||= matchesSearch(group);
    }
  }
  return root;
}

function flameButton(node, left, width) {
  const label = node.path.at(-1) ?? "everything at the peak";
  const hue = [...label].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 360, 7);
  const amount = `${formatSize(node.bytes)} in ${plural(node.count, "tensor")}, ${formatShare(node.bytes / (state.device.peak.bytes || 1))} of the peak`;
  const brief = state.flameBy === "stack" ? briefLine(label) : label;
  return element(
    "button",
    {
      type: "button",
      class: present([node.path.length === 0 && "plain", !node.found && "dimmed"]).join(" "),
      style: `left:${left * 100}%;width:${width * 100}%;top:${node.path.length * FLAME_ROW}px;--hue:${hue}`,
      tabindex: width < 0.03 && "-1",
      "aria-label": `${label}: ${amount}`,
      "data-key": node.path.join("\n"),
      pointermove: (event) => showTooltip(event, element("b", {}, label), element("p", {}, amount)),
      pointerleave: hideTooltip,
      click: () => {
        state.flamePath = node.path;
        hideTooltip();
        renderFlame();
      },
    },
    width > 0.025 && `${brief} · ${formatSize(node.bytes)}`,
  );
}

function renderFlame() {
  let focus = flameTree(state.device.peak.groups);
  const buttons = [];
  for (const label of state.flamePath) {
    if (!focus.children.has(label)) break;
    buttons.push(flameButton(focus, 0, 1));
    focus = focus.children.get(label);
  }
  let depth = 0;
  const place = (node, left) => {
    const width = focus.bytes ? node.bytes / focus.bytes : Number(node === focus);
    if (width < LEAST_FLAME_SHARE) return;
    buttons.push(flameButton(node, left, width));
    depth = Math.max(depth, node.path.length);
    for (const child of [...node.children.values()].sort((a, b) => b.bytes - a.bytes)) {
      place(child, left);
      left += child.bytes / focus.bytes;
    }
  };
  place(focus, 0);
  byId("flame").style.height = `${(depth + 1) * FLAME_ROW}px`;
  refill(byId("flame"), buttons);
}
