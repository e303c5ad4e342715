// The ranks of a job. A click on one opens its report below them.

const RANK_COLUMNS = [
  ["rank", "count"],
  ["state", "text"],
  ["peak", "bytes"],
  ["live", "bytes"],
  ["reserved", "bytes"],
  ["step", "count"],
  ["findings", "text"],
  ["device", "text"],
  ["file", "text"],
];

const openRank = () => state.page.job?.ranks.find(({ file }) => file === state.rank);

function showRank(file) {
  Object.assign(state, UNCHOSEN, { rank: file, deviceName: null });
  render();
  byId("rank-title").focus({ preventScroll: true });
  byId("rank-title").scrollIntoView({ block: "nearest" });
  askAtOnce();
}

function rankRow({
  rank,
  file,
  status,
  job,
  peak,
  live,
  reserved,
  step,
  device,
  findings,
  findingCount,
}) {
  const open = () =>
    button(`rank ${file}`, () => showRank(file), `rank ${rank}`, {
      class: "link",
      "aria-current": file === state.rank && "true",
    });
  const rest = findingCount - findings.length;
  const found = findings.join("; ") + (rest > 0 ? `; and ${rest} more` : "");
  const row = [
    { value: rank, content: open },
    job ? present([statusWords(job, true), status]).join(", ") : status,
    ...[peak, live, reserved, step],
    found && { value: found, content: () => element("span", { class: "over" }, found) },
    ...[device, file],
  ];
  return Object.assign(row, { mark: file === state.rank && "chosen" });
}

function renderRankTitle() {
  const row = openRank();
  byId("rank-title").hidden = state.rank === null;
  if (!row) return refill(byId("rank-title"), `${state.rank} is no longer part of the job.`);
  const absent = state.page.server
    ? (state.page.server.trouble ?? "Opening it…")
    : [
        "This page has no room for its report: ",
        element("code", {}, `streamprof report ${shellWord(row.path)}`),
      ];
  refill(
    byId("rank-title"),
    element("h2", {}, `Rank ${row.rank}`),
    muted(state.data ? `${row.file}: ${state.data.overview}` : absent),
    row.job && paragraph(statusWords(row.job)),
  );
}

function renderJob() {
  const { job } = state.page;
  byId("job").hidden = !job;
  if (!job) return;
  refill(
    byId("job"),
    element("h2", {}, "Ranks"),
    element(
      "div",
      {},
      job.ranks.length
        ? job.headlines.map((line) => paragraph(line))
        : paragraph("Waiting for the first rank."),
    ),
    element(
      "div",
      {},
      job.warnings.map((line) => element("p", { class: "banner" }, line)),
    ),
    job.ranks.length > 0 && table("ranks", RANK_COLUMNS, job.ranks.map(rankRow)),
    job.picture &&
      disclosure(
        "ranks",
        false,
        "The ranks over time, and what the worst holds more",
        picture(job.picture),
        job.lines.map((line) => element("p", { class: "lines" }, line)),
      ),
  );
  renderRankTitle();
}
