// Who held the peak: the flame graph's switches, and the table.

const HOLDER_COLUMNS = [
  ["size", "bytes"],
  ["share", "share"],
  ["tensors", "count"],
  ["name", "text"],
  ["category", "text"],
  ["scope", "text"],
  ["source line", "text"],
];

function renderPeak() {
  byId("peak").hidden = !state.device;
  if (!state.device) return;
  const { groups, bytes } = state.device.peak;
  const bytesWith = (field) =>
    groups.reduce((sum, group) => sum + (group[field] ? group.bytes : 0), 0);
  const hasStacks = groups.some((group) => group.line);
  if (!state.flameBy || !hasStacks)
    state.flameBy = bytesWith("line") > 2 * bytesWith("scope") ? "stack" : "scope";
  byId("by-stack").disabled = !hasStacks;
  byId("by-stack").title = hasStacks ? "" : "This input has no stacks";
  for (const by of ["scope", "stack"])
    byId(`by-${by}`).setAttribute("aria-pressed", state.flameBy === by);
  byId("all-frames-switch").hidden = state.flameBy !== "stack";
  renderFlame();
  const rows = groups
    .filter(matchesSearch)
    .map((group) => [
      group.bytes,
      group.bytes / (bytes || 1),
      group.count,
      group.name || "(unnamed)",
      group.category,
      group.scope,
      briefLine(group.line),
    ]);
  renderTable(byId("holders"), "holders", HOLDER_COLUMNS, rows);
}

function wirePeak() {
  const choose = (change) => {
    Object.assign(state, change, { flamePath: [] });
    renderPeak();
  };
  for (const by of ["scope", "stack"])
    byId(`by-${by}`).addEventListener("click", () => choose({ flameBy: by }));
  byId("all-frames").addEventListener("change", (event) =>
    choose({ allFrames: event.target.checked }),
  );
}
