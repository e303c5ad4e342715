// Numbers in words, as the command line prints them.

const TIME_UNITS = [
  ["h", 3600e9, 3],
  ["min", 60e9, 3],
  ["s", 1e9, 1],
  ["ms", 1e6, 1],
  ["µs", 1e3, 1],
];

const threeDigits = (value) => value.toFixed(value < 10 ? 2 : value < 100 ? 1 : 0);
const formatCount = (count) => count.toLocaleString("en-US");
const plural = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatShare = (share) => `${(share * 100).toFixed(share < 0.1 ? 1 : 0)}%`;

function formatSize(bytes) {
  if (bytes < 1024) return `${Math.round(bytes)} B`;
  const power = Math.min(Math.floor(Math.log2(bytes) / 10), 6);
  return `${threeDigits(bytes / 1024 ** power)} ${"KMGTPE"[power - 1]}iB`;
}

const timeUnit = (ns) => TIME_UNITS.find(([, scale, least]) => ns >= least * scale) ?? ["ns", 1];

function formatTime(ticks, clock = "ns") {
  if (clock === "point") return plural(Math.round(ticks), "point");
  const [name, scale] = timeUnit(ticks);
  return `${scale === 1 ? Math.round(ticks) : threeDigits(ticks / scale)} ${name}`;
}

/** Round values from `low` to `high`, each with its label in the unit of `scale`. */
function roundTicks(low, high, count, scale, unit) {
  const wanted = (high - low) / scale / count;
  const power = 10 ** Math.floor(Math.log10(wanted));
  const step = Math.max(
    [1, 2, 5, 10].find((factor) => factor * power >= wanted) * power,
    1 / scale,
  );
  const decimals = Math.max(0, -Math.floor(Math.log10(step) + 1e-6));
  const ticks = [];
  for (let n = Math.ceil(low / scale / step); n * step * scale <= high && ticks.length < 50; n++) {
    ticks.push([n * step * scale, `${(n * step).toFixed(decimals)} ${unit}`.trim()]);
  }
  return ticks;
}

/** A source line with only the last folder of its path. */
const briefLine = (line) => line.replace(/^.*[/\\](?=[^/\\]+[/\\][^/\\]+:\d+ \()/, "…/");

const shellWord = (word) =>
  /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;
