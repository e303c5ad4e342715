// The data, and what the user has chosen. The choices outlast a live update of the data.

// What cannot be carried to another device, rank or run.
const UNCHOSEN = {
  fetched: null, // tensors that the server gave for a zoom
  detailWanted: null, // the last question for those
  detailTrouble: null,
  times: null, // the zoom, as offsets from the start; null until the user has chosen one
  bytes: null, // likewise, in the stacked picture
  addresses: null, // and in the picture of addresses
  colourBy: null,
  filter: null, // {by, key}, or {finding} with a finding's key
  moment: null, // a position on the time axis; null for the peak
  pinned: null,
  groupBy: null,
  flameBy: null,
  flamePath: [],
};

const state = {
  ...UNCHOSEN,
  page: null, // all that came from the file or the server
  rank: null, // the file of the one that is open
  data: null, // the report on show
  runStart: null, // it tells a new run in the same file
  device: null,
  deviceName: null,
  picture: null,
  axis: "busy",
  search: "",
  allFrames: false,
};

const WHOLE_RUN = [0, Infinity]; // as a zoom, it grows with a live run
const STEPS_AT_A_GLANCE = 10;
const NAMELESS = {
  line: "(no stack)",
  scope: "(no scope)",
  category: "(no category)",
  name: "(unnamed)",
};

function choose(change) {
  Object.assign(state, change);
  render();
}

function ownTensors() {
  return (state.device.unpacked ??= new Tensors(state.device.tensors, state.data.span));
}

const tensorsFor = (from, to) => (state.fetched?.covers(from, to) ? state.fetched : ownTensors());
const pictureShown = () => state.picture ?? (state.device.isMoment ? "addresses" : "stack");
const wholeRun = () => [0, state.data.span + 1];
const timeWindow = () =>
  state.times === WHOLE_RUN ? wholeRun() : (state.times ?? openingWindow());

/** A short run opens whole, and a long one at the step of its peak. */
function openingWindow() {
  const tensors = ownTensors();
  if (state.device.isMoment) return [peakPosition(), wholeRun()[1]];
  const window = (reason) => tensors.windows.find((each) => each.reason === reason);
  const isShort = tensors.covers(...wholeRun()) && state.device.steps.length <= STEPS_AT_A_GLANCE;
  const first = window("chosen") ?? (!isShort && window("peak"));
  return first && first.to > first.from ? [first.from, first.to] : wholeRun();
}

function peakPosition() {
  const tensors = ownTensors();
  return tensors.positions[tensors.peak] ?? state.device.peak.t;
}

/** The moment that the totals are about, and the tensors that know most of it. */
function chosenMoment() {
  const isPeak = state.moment === null;
  const position = state.moment ?? peakPosition();
  const tensors = isPeak ? ownTensors() : tensorsFor(position, position);
  const index = isPeak ? tensors.peak : tensors.momentAt(position);
  return { isPeak, position, tensors, index, isKnown: isPeak || tensors.covers(position) };
}

function moment(offset) {
  const { clock, lead } = state.data;
  return clock === "point" ? `point ${Math.floor(lead + offset)}` : formatTime(lead + offset);
}

/** Rows of [start, first step, last step]. A long run's rows hold several steps. */
function stepMarks(tensors) {
  const marks = new Map(state.device.steps.map((row) => [row[0], row]));
  for (const [t, step] of tensors.steps) marks.set(t, [t, step, step]);
  return [...marks.values()].sort((a, b) => a[0] - b[0]);
}

/** Such as "1.20 s, step 3, backward". */
function placeWords(position) {
  const tensors = tensorsFor(position, position);
  const marks = tensors.covers(position) ? stepMarks(tensors) : state.device.steps;
  const [, first, last] = marks.findLast(([t]) => t <= position) ?? [];
  const step = first === last ? `step ${first}` : `one of steps ${first} to ${last}`;
  const phase = tensors.phases.find(({ from, to }) => from <= position && position < to);
  return present([moment(position), first !== undefined && step, phase?.name]).join(", ");
}

/** Whether every tensor was recorded then. Between samples, only earlier ones are followed. */
const isRecorded = (from, to = from) =>
  state.data.samples?.some(([start, end]) => start <= from && to <= end) ?? true;

const BETWEEN_SAMPLES = "Between samples, only the tensors of earlier ones are followed.";

/** The timeline's lowest and highest level from one position to another. */
function levelRange({ bucket, min, max }, from, to = from) {
  const [first, last] = [from, to].map((t) =>
    Math.min(Math.max(Math.floor(t / bucket), 0), max.length - 1),
  );
  return [Math.min(...min.slice(first, last + 1)), Math.max(...max.slice(first, last + 1))];
}

/** `*` stands for anything, and scopes may be left out between two slashes. */
function searchTest(query) {
  const pieces = query.toLowerCase().split(/\*|…|(?<=\/)/);
  const fits = (text) => {
    let from = 0;
    return pieces.every((piece) => {
      const found = text.indexOf(piece, from);
      from = found + piece.length;
      return found >= 0;
    });
  };
  return (kind) => kind.words.some(fits);
}

const chosenFinding = () => state.device.findings.find(({ key }) => key === state.filter?.finding);

function findingPosition({ t, kind }) {
  const { windows, positions, times } = ownTensors();
  const failure = windows.find(({ reason, anchor }) => reason === "failure" && times[anchor] === t);
  if (kind === "oom" && failure) return positions[failure.anchor];
  if (kind !== "oom" && kind !== "leak" && t === state.device.peak.t) return peakPosition();
  const last = countUpTo(times, t ?? state.data.span) - 1;
  return Math.max(positions[last] ?? 0, t ?? state.data.span);
}

/** Tells the tensors that the search and the filter pick out; null if there is neither. */
function markTest(tensors) {
  const [finding, { by, key }] = [chosenFinding(), state.filter ?? {}];
  const named = finding && tensors.named[state.device.findings.indexOf(finding)];
  const tests = present([
    state.search && searchTest(state.search),
    by && ((kind) => (by === "branch" ? branchKey(kind) : kind[by]) === key),
    named && ((kind) => named.has(kind.number)),
  ]);
  if (!tests.length) return null;
  const verdicts = tensors.kinds.map((kind) => tests.every((test) => test(kind)));
  const at = named && findingPosition(finding);
  const isLive = ({ start = at, end = Infinity }) => start <= at && at < end;
  // A finding may also be about memory that has been freed.
  const isOfLive =
    named && tensors.counted.some((each) => named.has(each.kind.number) && isLive(each));
  return (tensor) => verdicts[tensor.kind.number] && (!isOfLive || isLive(tensor));
}
