// A page that has a server: live updates, the job's status, and detail for any zoom.

const POLL_MILLISECONDS = 400;
const RETRY_MILLISECONDS = 1000;
const PATIENCE_MILLISECONDS = { "page.json": 8000, "detail.json": 60000 };

const server = {
  isReached: true,
  heardAt: performance.now(),
  isPressed: false,
  isEager: false,
  wake: () => {},
};

const isGrowing = () => Boolean(state.page.server?.following);

function askAtOnce() {
  server.isEager = true;
  server.wake();
}

function formatAge(seconds) {
  if (seconds < 120) return `${Math.floor(seconds)} s`;
  return seconds < 7200 ? `${Math.floor(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

const sentence = (words) => words.charAt(0).toUpperCase() + words.slice(1);

const statusWords = ({ words, scope }) => sentence(words) + (scope && `, in ${scope}`);

/** A state that the tail no longer watches, or that we cannot hear, is only the last one seen. */
function isOutdated({ state: name }) {
  const { server: told } = state.page;
  return (
    Boolean(told?.status) &&
    !["ended", "failed"].includes(name) &&
    !(server.isReached && told.following)
  );
}

function renderStatus() {
  const { status } = state.page.server ?? {};
  byId("status").hidden = !status;
  byId("link").hidden = !state.page.server;
  const isOver =
    status && !state.page.server.following && ["ended", "failed"].includes(status.state);
  const link = server.isReached ? "connected" : isOver ? "stopped" : "lost";
  const silence = formatAge((performance.now() - server.heardAt) / 1000);
  const words = {
    connected: "Connected",
    stopped: "The server has stopped",
    lost: `No link to the server for ${silence}; reconnecting`,
  };
  refill(byId("link"), words[link]);
  byId("link").dataset.state = link;
  if (!status) return;
  refill(byId("status"), isOutdated(status) && "Last seen: ", statusWords(status));
  byId("status").dataset.state = isOutdated(status) ? "outdated" : status.state;
}

async function ask(route, query) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  const signal = AbortSignal.timeout(PATIENCE_MILLISECONDS[route]);
  const response = await fetch(`${route}?${new URLSearchParams(given)}`, { signal });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

const pause = (milliseconds) =>
  new Promise((resolve) => {
    server.wake = resolve;
    setTimeout(resolve, milliseconds);
  });

/** The answer has only the parts that are new. */
function update(answer) {
  const before = state.page;
  const isRedrawn = (answer.report ?? null) !== null || ("report" in answer && before.report);
  selection.protects = true;
  state.page = { ...before, ...answer };
  if (
    isRedrawn ||
    Boolean(before.job) !== Boolean(state.page.job) ||
    before.server.rank !== state.page.server.rank
  )
    render();
  else {
    renderStatus();
    renderJob();
  }
  selection.protects = false;
}

/** It never gives up, since a tail that has stopped may be started again. */
async function follow() {
  for (;;) {
    if (!server.isEager) await pause(server.isReached ? POLL_MILLISECONDS : RETRY_MILLISECONDS);
    server.isEager = false;
    if (document.hidden) continue;
    const { rank } = state;
    const answer = await ask("page.json", { ...state.page.server.editions, rank }).catch(
      () => null,
    );
    const isBack = answer && !server.isReached;
    server.isReached = answer !== null;
    if (server.isReached) server.heardAt = performance.now();
    // Nothing moves between a press and its click, or under a drag.
    if (!server.isPressed && rank === state.rank) update(answer ?? {});
    if (isBack && state.detailTrouble) choose({ detailWanted: null });
  }
}

let detailTimer = null;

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
  if (JSON.stringify(query) === state.detailWanted) return;
  Object.assign(state, { detailWanted: JSON.stringify(query), detailTrouble: null });
  clearTimeout(detailTimer);
  detailTimer = setTimeout(() => fetchDetail(query), 60);
}

async function fetchDetail(query, arrive = () => {}) {
  const [device, wanted] = [state.device, state.detailWanted];
  const answer = await ask("detail.json", query).catch(() => ({
    trouble: "The server did not give this view's tensors.",
  }));
  if (device !== state.device || wanted !== state.detailWanted) return;
  if ("step" in query) refill(byId("step-trouble"), answer.trouble);
  else state.detailTrouble = answer.trouble;
  if (answer.tensors) {
    state.fetched = new Tensors(answer.tensors, state.data.span);
    arrive(state.fetched.windows[0]);
  }
  render();
}

function fetchStep(step) {
  state.detailWanted = `step ${step}`;
  clearTimeout(detailTimer);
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
  addEventListener("pointermove", (event) => (server.isPressed &&= event.buttons > 0));
  document.addEventListener("visibilitychange", askAtOnce);
  document.addEventListener("selectionchange", () => {
    if (!selection.hasHeldBack || !getSelection().isCollapsed) return;
    render();
    selection.hasHeldBack = false;
  });
  if (state.page.server) follow();
}
