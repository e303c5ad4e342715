// A page that has a server: live updates, the job's status, and detail for any zoom.

const POLL_MILLISECONDS = 400;
const RETRY_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = 8000; // for one answer
const STATUS_NAMES = {
  waiting: "Waiting for the log",
  catching_up: "Catching up",
  running: "Running",
  silent: "Silent",
  ended: "Ended",
  failed: "Failed",
};

const server = { isReached: true, heardAt: performance.now(), wake: () => {}, isPressed: false };

const isGrowing = () => Boolean(state.page.server?.following);
const askAtOnce = () => server.wake();

function formatAge(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** A job's state in words. Where a writer promises no heartbeat, only the age is known. */
function statusWords({ status, age, progress, scope, hasHeartbeat }, brief = false) {
  const isOver = status === "ended" || status === "failed";
  const name = status === "running" && !hasHeartbeat ? null : STATUS_NAMES[status];
  return present([
    status === "catching_up" && progress !== null
      ? `${name}, ${Math.floor(progress * 100)}%`
      : name,
    age !== null && !isOver && status !== "catching_up" && `last event ${formatAge(age)} ago`,
    scope &&
      status !== "ended" &&
      (!brief || status === "silent") &&
      `${status === "running" ? "in" : "last in"} ${scope}`,
  ]).join(" · ");
}

function renderStatus() {
  const { job, following } = state.page.server ?? {};
  byId("status").hidden = !job;
  byId("link").hidden = !state.page.server;
  const lost = `No link to the server for ${formatAge((performance.now() - server.heardAt) / 1000)}`;
  const link = server.isReached
    ? "Connected"
    : following
      ? `${lost}; reconnecting`
      : "The server has stopped";
  refill(byId("link"), link);
  byId("link").dataset.state = server.isReached ? "connected" : following ? "lost" : "stopped";
  if (!job) return;
  const isStale = !server.isReached && following;
  refill(byId("status"), isStale && "Last seen: ", statusWords(job));
  byId("status").dataset.state = isStale ? "stale" : job.status;
}

async function ask(route, query) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS);
  const response = await fetch(`${route}?${new URLSearchParams(given)}`, { signal });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const pause = (milliseconds) =>
  new Promise((resolve) => {
    server.wake = resolve;
    setTimeout(resolve, milliseconds);
  });

/** It never gives up, since a tail that has stopped may be started again. */
async function follow() {
  for (;;) {
    await pause(server.isReached ? POLL_MILLISECONDS : RETRY_MILLISECONDS);
    if (document.hidden) continue;
    const { rank } = state;
    const isCurrent = !state.page.job || rank === state.page.server.rank;
    const page = await ask("page.json", {
      after: isCurrent ? state.page.server.edition : null,
      rank,
    }).catch(() => false);
    server.isReached = page !== false;
    if (server.isReached) server.heardAt = performance.now();
    // Nothing moves between a press and its click, or under a drag. The next answer is newer anyway.
    if (server.isPressed) continue;
    selection.protects = true;
    if (page && rank === state.rank && (page.report || page.job)) show(page);
    else if (page && rank === state.rank) state.page.server = page.server;
    renderStatus();
    selection.protects = false;
  }
}

let detailTimer = null;
let detailWanted = null;

/** Once the view has stood still for a moment. */
function fetchDetailSoon() {
  const [from, to] = timeWindow();
  if (!state.page.server?.hasDetail || plots.zoomed.tensors.covers(from, to)) return;
  const query = {
    rank: state.rank,
    device: state.device.number,
    since: Math.floor(from),
    until: Math.ceil(to),
  };
  if (JSON.stringify(query) === detailWanted) return;
  detailWanted = JSON.stringify(query);
  clearTimeout(detailTimer);
  detailTimer = setTimeout(() => fetchDetail(query), 60);
}

async function fetchDetail(query, arrive = () => {}) {
  const [device, wanted] = [state.device, detailWanted];
  const answer = await ask("detail.json", query).catch(() => ({
    trouble: "The server did not give this view's tensors.",
  }));
  if (device !== state.device || wanted !== detailWanted) return;
  state.detailTrouble = answer.trouble;
  if (answer.tensors) {
    state.fetched = new Tensors(answer.tensors, state.data.span);
    arrive(state.fetched.windows[0]);
  }
  render();
}

function fetchStep(step) {
  detailWanted = `step ${step}`;
  fetchDetail({ rank: state.rank, device: state.device.number, step }, ({ from, to }) =>
    Object.assign(state, UNZOOMED, { times: [from, to] }),
  );
}

function wireServer() {
  addEventListener(
    "pointerdown",
    (event) => (server.isPressed = event.button === 0 && !event.target.closest("select")),
  );
  for (const type of ["pointerup", "pointercancel", "blur"])
    addEventListener(type, () => setTimeout(() => (server.isPressed = false)));
  document.addEventListener("visibilitychange", askAtOnce);
  document.addEventListener("selectionchange", () => {
    if (!selection.hasHeldBack || !getSelection().isCollapsed) return;
    render();
    selection.hasHeldBack = false;
  });
  if (state.page.server) follow();
}
