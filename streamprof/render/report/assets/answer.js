// The top of the page: warnings, the peak and the findings.

function renderWarnings() {
  const { warnings, complete, devices } = state.data;
  const failures = devices
    .filter((device) => device.ooms.length)
    .map((device) => {
      const more =
        device.oomCount > 1 ? ` (${formatCount(device.oomCount)} requests failed in all)` : "";
      return `${device.name}: ${device.ooms.at(-1).words}${more}`;
    });
  const banner = (lines, grave) =>
    lines.length > 0 &&
    element(
      "div",
      { class: grave ? "banner grave" : "banner" },
      lines.map((line) => element("p", {}, line)),
    );
  const all = JSON.stringify([warnings, failures]);
  if (byId("warnings").dataset.shown === all) return; // or a screen reader would say it at every update
  byId("warnings").dataset.shown = all;
  refill(byId("warnings"), banner(failures, true), banner(warnings, !complete));
}

function figures(device) {
  const { peak, reserved, capacity } = device;
  const figure = (label, bytes) =>
    element(
      "div",
      { class: "figure" },
      element("span", { class: "muted" }, label),
      element("b", {}, formatSize(bytes)),
    );
  return [
    element(
      "div",
      { class: "figures" },
      figure(`Peak on ${device.name}`, peak.bytes),
      reserved && figure("Reserved at most", reserved.peakBytes),
      capacity > 0 && figure(device.model || "Capacity", capacity),
      peak.preexistingBytes > 0 && figure("Older than the recording", peak.preexistingBytes),
      figure(state.data.following ? "Live now" : "Live at the end", device.liveBytes),
    ),
    element("p", {}, `${peak.exact} bytes in ${plural(peak.count, "tensor")} ${peak.place}`),
  ];
}

function finding({ title, evidence, advice, bytes }, position) {
  return element(
    "details",
    { class: "finding", open: position === 0 && "", "data-key": `finding ${position}` },
    element("summary", { "data-key": `summary ${position}` }, title),
    evidence.map((line) => element("p", { class: "muted" }, line)),
    element("p", {}, element("b", {}, "Try: "), advice, ` At stake: ${formatSize(bytes)}.`),
  );
}

function renderAnswer() {
  const { data, device } = state;
  document.title = `${data.title} · streamprof`;
  byId("title").textContent = data.title;
  byId("overview").textContent = data.overview;
  renderWarnings();
  byId("answer").hidden = !device && data.sections.some((section) => section.leads);
  refill(
    byId("figures"),
    device
      ? figures(device)
      : element(
          "p",
          {},
          data.following ? "Waiting for the first tensor." : "No tensor held memory.",
        ),
  );
  refill(byId("findings"), data.findings.map(finding));
  const summary = `${data.findings.length ? "" : "No findings. "}${plural(data.unchecked.length, "check")} lacked data`;
  refill(
    byId("notes"),
    data.notes.map((note) => element("p", {}, note)),
    data.unchecked.length
      ? element(
          "details",
          { "data-key": "unchecked" },
          element("summary", { "data-key": "reasons" }, summary),
          data.unchecked.map((line) => element("p", {}, line)),
        )
      : device && !data.findings.length && element("p", {}, "No findings."),
  );
}
