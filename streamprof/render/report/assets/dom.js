// Building elements. Text only ever enters the page as text nodes, never as markup.

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

function element(tag, attributes, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false && value !== null) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

/** Replaces the children. Focus, scrolling and open details stay with those of the same `data-key`. */
function refill(parent, ...children) {
  const keyed = () => [...parent.querySelectorAll("[data-key]")];
  const before = new Map(
    keyed().map((node) => [
      node.dataset.key,
      [node === document.activeElement, node.scrollTop, node.open],
    ]),
  );
  parent.replaceChildren(...present(children));
  for (const node of keyed().filter((node) => before.has(node.dataset.key))) {
    const [focused, scrollTop, open] = before.get(node.dataset.key);
    if (focused) node.focus({ preventScroll: true });
    if (scrollTop) node.scrollTop = scrollTop;
    if (open !== undefined) node.open = open;
  }
}

const facts = (pairs) =>
  element(
    "dl",
    {},
    pairs
      .filter(([, value]) => value)
      .map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]),
  );

const legendEntry = ([colour, label]) =>
  element("span", {}, element("i", { style: `background:var(${colour})` }), label);

function showTooltip(pointer, ...content) {
  const tip = byId("tooltip");
  tip.replaceChildren(...present(content));
  tip.hidden = false;
  tip.style.left = tip.style.top = "0";
  const beside = (at, size, room) => Math.max(at + 14 + size < room ? at + 14 : at - 14 - size, 4);
  const { offsetWidth, offsetHeight } = tip;
  tip.style.left = `${beside(pointer.clientX, offsetWidth, document.documentElement.clientWidth)}px`;
  tip.style.top = `${beside(pointer.clientY, offsetHeight, innerHeight)}px`;
}

function hideTooltip() {
  byId("tooltip").hidden = true;
}
