// The views that only some inputs have. Each is sentences, a picture and tables.

function picture(source) {
  const svg = new DOMParser().parseFromString(source, "image/svg+xml").documentElement;
  svg.setAttribute("class", "picture");
  return document.importNode(svg, true);
}

function sectionTable(section, { title, columns, rows, leftOut }) {
  const holder = element("div", {});
  renderTable(holder, `${section.title} ${title}`, columns, rows);
  return [
    element("h3", {}, title),
    holder,
    leftOut > 0 &&
      element(
        "p",
        { class: "muted" },
        `${plural(leftOut, "more row")} left out, to keep this page small.`,
      ),
  ];
}

function renderSections() {
  const view = (section) =>
    element(
      "section",
      {},
      element("h2", {}, section.title),
      section.picture && picture(section.picture),
      section.lines.map((line) => element("p", { class: "lines" }, line)),
      section.tables.map((table) => sectionTable(section, table)),
    );
  const { sections } = state.data;
  refill(byId("leading-sections"), sections.filter((section) => section.leads).map(view));
  refill(byId("sections"), sections.filter((section) => !section.leads).map(view));
}
