// A table that sorts by any column. A column is [title, kind], and a missing cell sorts last.

const ROWS_AT_FIRST = 100;
const CELL_FORMATS = {
  text: (words) => words,
  bytes: (bytes) => (bytes < 0 ? "−" : "") + formatSize(Math.abs(bytes)),
  seconds: (seconds) => formatTime(seconds * 1e9),
  count: formatCount,
  share: formatShare,
};
const tableChoices = new Map();

const isMissing = (cell) => cell === null || cell === "";

function sortedRows(rows, { column, descending }) {
  const compare = (a, b) =>
    typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b;
  return [...rows].sort((first, second) => {
    const [a, b] = [first[column], second[column]];
    if (isMissing(a) || isMissing(b)) return isMissing(a) - isMissing(b);
    return descending ? compare(b, a) : compare(a, b);
  });
}

function renderTable(parent, key, columns, rows) {
  if (!tableChoices.has(key))
    tableChoices.set(key, { column: null, descending: false, shown: ROWS_AT_FIRST });
  const choice = tableChoices.get(key);
  const choose = (change) => {
    Object.assign(choice, change);
    renderTable(parent, key, columns, rows);
  };
  const used = [...columns.keys()].filter(
    (column) => !rows.length || rows.some((row) => !isMissing(row[column])),
  );
  const style = (column) => ({ class: columns[column][1] !== "text" && "number" });
  const header = (column) => {
    const [title, kind] = columns[column];
    const active = choice.column === column;
    const click = () =>
      choose({ column, descending: active ? !choice.descending : kind !== "text" });
    const order = active && (choice.descending ? "descending" : "ascending");
    return element(
      "th",
      { ...style(column), scope: "col", "aria-sort": order },
      element("button", { type: "button", click, "data-key": `${key} ${title}` }, title),
    );
  };
  const cell = (row, column) =>
    element(
      "td",
      style(column),
      !isMissing(row[column]) && CELL_FORMATS[columns[column][1]](row[column]),
    );
  const ordered = choice.column === null ? rows : sortedRows(rows, choice);
  const body = ordered.slice(0, choice.shown).map((row) =>
    element(
      "tr",
      {},
      used.map((column) => cell(row, column)),
    ),
  );
  const table = element(
    "table",
    {},
    element("thead", {}, element("tr", {}, used.map(header))),
    element("tbody", {}, body),
  );
  refill(
    parent,
    element("div", { class: "scroller", "data-key": key }, table),
    rows.length > choice.shown &&
      element(
        "button",
        { type: "button", class: "more", click: () => choose({ shown: Infinity }) },
        `Show all ${plural(rows.length, "row")}`,
      ),
  );
}
