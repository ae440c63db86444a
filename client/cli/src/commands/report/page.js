
// Draws a report. Whatever comes from the data goes into the page as text nodes, and never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const COLOURS = ["#2a7ab9", "#e06c00", "#1a9a6c", "#cc4f8e", "#8a6bd1", "#a8870a", "#d1453b", "#3aa6b9"];
const [SECOND, MINUTE, HOUR, DAY] = [1e3, 6e4, 36e5, 864e5];
const MONTH = 30.44 * DAY;
const [HEIGHT, TOP, BOTTOM, RIGHT] = [260, 10, 24, 8];

function html(name, ...children) {
  const node = document.createElement(name);
  node.append(...children);
  return node;
}

function svg(name, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  Object.entries(attributes).forEach(([key, value]) => node.setAttribute(key, value));
  node.append(...children);
  return node;
}

// Times

const clock = new Intl.DateTimeFormat("en-US", {
  timeZone: data.zone, hourCycle: "h23",
  year: "numeric", month: "numeric", day: "numeric", hour: "numeric", minute: "numeric", second: "numeric",
});

/** The time in UTC whose digits the report's zone shows at `time`. */
function local(time) {
  const part = Object.fromEntries(clock.formatToParts(time).map(({ type, value }) => [type, Number(value)]));
  const day = new Date(0).setUTCFullYear(part.year, part.month - 1, part.day);
  return day + part.hour * HOUR + part.minute * MINUTE + part.second * SECOND + time - Math.floor(time / SECOND) * SECOND;
}

const offset = (time) => local(time) - time;

/** Some characters of 2025-01-31 08:00:00.000. */
const digits = (shown, from, to) => new Date(shown).toISOString().replace("T", " ").slice(from, to);
const written = (time) => digits(local(time), 0, time % SECOND ? 23 : 19);

/** Up to about `most` round times, each with its label. */
function timeTicks([from, to], most) {
  const steps = [[1, [1, 10, 100]], [SECOND, [1, 5, 15, 30]], [MINUTE, [1, 5, 15, 30]], [HOUR, [1, 3, 6, 12]],
    [DAY, [1, 2, 7, 14]], [MONTH, [1, 3, 6, 12, 24, 60, 120, 600, 1200, 12000, 60000]]];
  const all = steps.flatMap(([unit, counts]) => counts.map((count) => [unit, count]));
  const [unit, count] = all.find(([unit, count]) => (to - from) / (unit * count) <= most) ?? all.at(-1);
  const start = new Date(local(from));
  const first = Math.floor((unit === MONTH ? start.getUTCFullYear() * 12 + start.getUTCMonth() : start / unit) / count);
  const ticks = Array.from({ length: most + 2 }, (_, index) => {
    const units = (first + index) * count;
    const shown = unit === MONTH ? new Date(0).setUTCFullYear(0, units, 1) : units * unit;
    const time = shown - offset(shown - offset(shown));
    const ofDay = { 1: [14, 23], [SECOND]: [11, 19] }[unit] ?? [11, 16];
    return [time, digits(shown, ...(unit === MONTH ? [0, count < 12 ? 7 : 4] : shown % DAY ? ofDay : [5, 10]))];
  });
  return ticks.filter(([time]) => from <= time && time <= to);
}

/** The first index whose time is at least `time`. */
function search(times, time) {
  let [low, high] = [0, times.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    [low, high] = times[middle] < time ? [middle + 1, high] : [low, middle];
  }
  return low;
}

/** A longer step than this is a gap: half as much again as a bucket, or as the line's usual step. */
function longestStep(times, bucket) {
  const steps = bucket ? [bucket] : times.slice(1).map((time, at) => time - times[at]).filter((step) => step > 0);
  return 1.5 * (steps.sort((a, b) => a - b)[(steps.length - 1) >> 1] ?? 0);
}

// Charts

const lines = data.charts.flatMap((chart) => chart.lines);
const labels = [...new Set(lines.map((line) => line.label))];
const ends = [Math.min(...lines.map((line) => line.times[0])), Math.max(...lines.map((line) => line.times.at(-1)))];
const margin = (ends[1] - ends[0]) / 100 || HOUR;
const whole = [ends[0] - margin, ends[1] + margin];
const number = (value) => String(Number(value.toPrecision(7)));
let range = whole;

/** The line's stretches without a gap, each as columns of pixels with their x and the indices of their points. */
function stretches(line, [first, end], x) {
  const all = [];
  for (let at = first; at < end; at++) {
    if (at === first || line.times[at] - line.times[at - 1] > line.longestStep) all.push([]);
    const [columns, place] = [all.at(-1), x(line.times[at])];
    if (Math.round(columns.at(-1)?.x) !== Math.round(place)) columns.push({ x: place, points: [] });
    columns.at(-1).points.push(at);
  }
  return all;
}

function shapes(line, statistics, indices, x, y) {
  const [main, low, high] = [statistics[0] === "min" ? "max" : statistics[0], "min", "max"]
    .map((name) => line.values[statistics.indexOf(name)]);
  const least = (list, points) => points.reduce((least, at) => Math.min(least, list[at]), Infinity);
  const most = (list, points) => points.reduce((most, at) => Math.max(most, list[at]), -Infinity);
  const place = (column, value) => `${column.x.toFixed(1)} ${y(value).toFixed(1)}`;
  const paths = { band: "", line: "", dots: "" };
  for (const columns of stretches(line, indices, x)) {
    const corners = columns.flatMap((column) => {
      const { points } = column;
      const values = points.length > 1 ? [least(main, points), most(main, points), main[points.at(-1)]] : [];
      return [main[points[0]], ...values].map((value) => place(column, value));
    });
    paths[columns.length > 1 ? "line" : "dots"] += `M${corners.join("L")}${columns.length > 1 ? "" : "h0"}`;
    if (low && high) {
      const upper = columns.map((column) => place(column, most(high, column.points)));
      const lower = columns.map((column) => place(column, least(low, column.points))).reverse();
      paths.band += `M${[...upper, ...lower].join("L")}Z`;
    }
  }
  return svg("g", { color: line.colour }, ...Object.entries(paths).map(([name, d]) => svg("path", { class: name, d })));
}

class Chart {
  constructor({ field, statistics, step, lines }) {
    this.statistics = statistics;
    this.lines = lines.map((line) => ({
      ...line,
      colour: COLOURS[labels.indexOf(line.label) % COLOURS.length],
      longestStep: longestStep(line.times, step),
      isShown: true,
    }));
    this.plot = svg("svg", { role: "img", "aria-label": field });
    this.reading = html("output");
    const what = { avg: "Average", value: "Every point" }[statistics[0]] ?? "Maximum";
    const band = statistics.includes("min") ? ", with a band from the minimum to the maximum" : "";
    const parts = [html("p", what + (data.every ? ` per ${data.every}` : "") + band), this.plot, this.reading, this.legend()];
    this.node = html("section", html("h2", field), ...(lines.length ? parts : [html("p", "There are no values.")]));
    this.listen();
  }

  legend() {
    const legend = html("div", ...this.lines.filter((line) => line.label || this.lines.length > 1).map((line) => {
      const box = Object.assign(html("input"), { type: "checkbox", checked: true });
      box.onchange = () => {
        line.isShown = box.checked;
        this.draw();
      };
      const label = html("label", box, html("span", line.label || "no tags"));
      label.style.color = line.colour;
      return label;
    }));
    legend.className = "legend";
    return legend;
  }

  listen() {
    const timeAt = (event) => this.time(event.clientX - this.plot.getBoundingClientRect().left);
    let start = null;
    this.plot.onpointerdown = (event) => {
      start = timeAt(event);
      this.plot.setPointerCapture(event.pointerId);
      this.read(event);
    };
    this.plot.onpointermove = (event) => {
      const [left, right] = [start ?? 0, start === null ? 0 : timeAt(event)].map(this.x).sort((a, b) => a - b);
      this.chosen.setAttribute("x", left);
      this.chosen.setAttribute("width", right - left);
      this.read(event);
    };
    this.plot.onpointerup = this.plot.onpointercancel = (event) => {
      const chosen = [start ?? timeAt(event), timeAt(event)].sort((a, b) => a - b);
      start = null;
      show(event.type === "pointerup" && this.x(chosen[1]) - this.x(chosen[0]) > 8 ? chosen : range);
    };
    this.plot.ondblclick = () => show(whole);
  }

  /** Writes out the point that is nearest to the pointer. */
  read(event) {
    const { left, top } = this.plot.getBoundingClientRect();
    const [across, down] = [event.clientX - left, event.clientY - top];
    const near = this.lines.filter((line) => line.isShown).flatMap((line) => {
      const next = search(line.times, this.time(across));
      return [next - 1, next].filter((at) => at in line.times).map((at) => (
        { line, at, away: Math.hypot(4 * (this.x(line.times[at]) - across), this.y(line.values[0][at]) - down) }));
    });
    const { line, at } = near.sort((a, b) => a.away - b.away)[0] ?? {};
    const values = line && this.statistics.map((name, list) => `${name} ${number(line.values[list][at])}`);
    this.reading.textContent = line ? [written(line.times[at]), line.label, ...values].filter(Boolean).join(" · ") : "";
  }

  draw() {
    if (!this.plot.isConnected) return;
    // A point on either side lets a line run to the edge.
    const shown = this.lines.filter((line) => line.isShown).map((line) => (
      [line, [Math.max(0, search(line.times, range[0]) - 1), Math.min(line.times.length, search(line.times, range[1]) + 1)]]));
    let [low, high] = [Infinity, -Infinity];
    for (const [line, indices] of shown) {
      for (const value of line.values.flatMap((list) => list.slice(...indices))) {
        [low, high] = [Math.min(low, value), Math.max(high, value)];
      }
    }
    if (low > high) [low, high] = [0, 1];
    const room = Math.max(high / 20 - low / 20, Math.abs(high) * 1e-6) || 1;
    [low, high] = [low - room, high + room];
    const power = 10 ** Math.floor(Math.log10((high - low) / 5));
    const step = power * [1, 2, 5, 10].find((factor) => (high - low) / (power * factor) <= 6);
    const levels = Array.from({ length: 7 }, (_, index) => (Math.ceil(low / step) + index) * step).filter((value) => value <= high);

    const left = 12 + 7 * Math.max(...levels.map((value) => number(value).length));
    const width = this.plot.clientWidth - left - RIGHT;
    const floor = HEIGHT - BOTTOM;
    this.x = (time) => left + ((time - range[0]) / (range[1] - range[0])) * width;
    this.time = (x) => range[0] + ((x - left) / width) * (range[1] - range[0]);
    this.y = (value) => floor - ((value - low) / (high - low)) * (floor - TOP);
    this.chosen = svg("rect", { class: "chosen", y: TOP, height: floor - TOP });
    const ticks = timeTicks(range, Math.max(2, Math.floor(width / 70))).filter(([time]) => this.x(time) < left + width - 20);
    this.plot.replaceChildren(
      ...levels.flatMap((value) => [
        svg("path", { class: "rule", d: `M${left} ${this.y(value)}h${width}` }),
        svg("text", { x: left - 6, y: this.y(value) + 4, "text-anchor": "end" }, number(value)),
      ]),
      ...ticks.flatMap(([time, label]) => [
        svg("path", { class: "rule", d: `M${this.x(time)} ${TOP}V${floor + 4}` }),
        svg("text", { x: this.x(time), y: HEIGHT - 6, "text-anchor": "middle" }, label),
      ]),
      // An inner picture clips what lies outside it.
      svg("svg", { x: left, width, height: floor, viewBox: `${left} 0 ${width} ${floor}` },
        ...shown.map(([line, indices]) => shapes(line, this.statistics, indices, this.x, this.y)), this.chosen),
    );
  }
}

// The page

const charts = data.charts.map((chart) => new Chart(chart));
const shownRange = html("output");

/** Each button's sign, its name, and where the range then starts and ends, in lengths of the present one. */
const buttons = [["+", "Zoom in", 0.25, 0.75], ["−", "Zoom out", -0.5, 1.5], ["←", "Earlier", -0.5, 0.5],
  ["→", "Later", 0.5, 1.5], ["All", "Show all", -1e15, 1e15]].map(([sign, name, ...shares]) => {
  const button = Object.assign(html("button", sign), { title: name, ariaLabel: name });
  button.onclick = () => show(shares.map((share) => range[0] + share * (range[1] - range[0])));
  return button;
});

function show([from, to]) {
  const length = Math.min(Math.max(to - from, 5), whole[1] - whole[0]);
  const start = Math.min(Math.max(from, whole[0]), whole[1] - length);
  range = [start, start + length];
  buttons.slice(1).forEach((button) => (button.disabled = length === whole[1] - whole[0]));
  const [first, last] = [Math.max(range[0], ends[0]), Math.min(range[1], ends[1])];
  shownRange.textContent = [first, last].map((time) => digits(local(time), 0, length < HOUR ? 19 : 16)).join(" to ");
  charts.forEach((chart) => chart.draw());
}

const facts = [
  ["Table", data.table],
  ["Streams", data.streams],
  ["Allows", data.allows],
  ["Owner", data.owner],
  ["Verified", `${digits(local(data.verified), 0, 19)}, when this page was made`],
  ["Signed", data.asOf === null ? "never" : `${digits(local(data.asOf), 0, 19)} or later, for each stream`],
  ["Times", data.zone],
];
document.title = `${data.view}: ${data.table}`;
document.querySelector("main").append(
  html("h1", data.view),
  html("dl", ...facts.flatMap(([name, text]) => [html("dt", name), html("dd", text)])),
  html("ul", ...data.notes.map((note) => html("li", note))),
  ...(lines.length ? [html("p", "Drag across a chart to zoom."), html("nav", ...buttons, shownRange)] : []),
  ...charts.map((chart) => chart.node),
);
if (lines.length) {
  show(whole);
  window.addEventListener("resize", () => show(range));
}
