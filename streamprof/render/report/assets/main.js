// Start-up, the page-wide switches, and live updates.

const POLL_MILLISECONDS = 400;

function renderDevice() {
  const { devices } = state.data;
  state.device = devices.find((device) => device.name === state.deviceName) ?? devices[0];
  const options = byId("device").options;
  if (
    devices.length !== options.length ||
    devices.some((device, place) => options[place].value !== device.name)
  ) {
    refill(
      byId("device"),
      devices.map(({ name }) => element("option", { value: name }, name)),
    );
  }
  byId("device").value = state.device?.name;
  byId("device-switch").hidden = devices.length < 2;
  renderAnswer();
  renderExplorer();
  renderPeak();
}

function show(data) {
  if (state.data && state.data.start !== data.start) state.times = state.heights = null; // a new run
  if (state.times || state.heights) state.deviceName ??= state.device?.name;
  state.data = unpack(data);
  byId("liveness").hidden = data.following === undefined;
  byId("liveness").textContent = data.following ? "● Live" : "Ended";
  renderDevice();
  renderSections();
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  byId("theme").textContent = theme === "dark" ? "Light theme" : "Dark theme";
  if (state.data) renderExplorer();
}

async function follow() {
  while (state.data.following) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
    try {
      const response = await fetch(`page.json?after=${state.data.edition}`);
      if (response.status === 200) show(await response.json());
    } catch {
      byId("liveness").textContent = "Disconnected; this is the last state seen";
      await new Promise((resolve) => setTimeout(resolve, 5 * POLL_MILLISECONDS));
    }
  }
}

function wirePage() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const followSystem = () => setTheme(system.matches ? "dark" : "light");
  followSystem();
  system.addEventListener("change", followSystem);
  byId("theme").addEventListener("click", () =>
    setTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark"),
  );
  byId("device").addEventListener("change", (event) => {
    Object.assign(state, { deviceName: event.target.value, heights: null, flamePath: [] });
    pin(null);
    renderDevice();
  });
  byId("search").addEventListener("input", (event) => {
    state.search = event.target.value.trim().toLowerCase();
    renderExplorer();
    renderPeak();
  });
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target === byId("search")) return;
    event.preventDefault();
    byId("search").focus();
  });
}

wirePage();
wireExplorer();
wirePeak();
show(JSON.parse(byId("data").textContent));
document.body.dataset.drawn = "true";
follow();
