// The tiles of throughput and memory, from successive replies of GET /status.

import { $, setText } from "./dom.js";
import { bytes, count, plural, rate } from "./format.js";

const HISTORY = 60; // readings in the chart

const readings = new Map(); // each replica's last: a load balancer may choose another each time
const rates = [];

function fill(tile, figure, note) {
  setText($(`${tile} strong`), figure);
  setText($(`${tile} small`), note);
}

function meter(tile, used, budget, figure, note) {
  fill(tile, figure, note);
  $(`${tile} progress`).value = budget ? used / budget : 0;
}

function drawChart() {
  const top = Math.max(1, ...rates);
  const points = rates.map((value, n) => `${(100 * n) / Math.max(1, rates.length - 1)},${100 - (100 * value) / top}`);
  $("#throughput polyline").setAttribute("points", points.join(" "));
  $("#throughput polygon").setAttribute("points", ["0,100", ...points, "100,100"].join(" "));
}

function drawThroughput({ replica, generated_tokens: tokens, prompt_tokens: prompts }) {
  const now = performance.now();
  const last = readings.get(replica);
  if (last && tokens >= last.tokens) {
    rates.push(((tokens - last.tokens) * 1000) / (now - last.now));
    if (rates.length > HISTORY) rates.shift();
    drawChart();
  }
  readings.set(replica, { tokens, now });
  fill("#throughput", rates.length ? rate(rates.at(-1)) : "–", `${count(tokens)} generated, ${count(prompts)} in prompts`);
}

export function drawTiles(status) {
  drawThroughput(status);
  // A tenant is told only of its own requests, and nothing of the memory that it shares.
  if (document.body.classList.toggle("tenant", !("pages" in status))) {
    return fill("#requests", count(status.sequences), `${count(status.requests)} ended`);
  }
  fill("#requests", count(status.sequences), `${count(status.running)} running, ${count(status.waiting)} waiting`);
  const { used_pages: used, pages } = status;
  meter("#kv", used, pages, `${rate((100 * used) / pages)}%`, `of ${plural(pages, "page")}`);
  for (const tier of ["device", "host"]) {
    const [size, budget] = [status[`${tier}_adapter_bytes`], status[`${tier}_adapter_budget`]];
    meter(`#${tier}`, size, budget, bytes(size), `of ${bytes(budget)}, ${plural(status[`${tier}_adapters`], "adapter")}`);
  }
}
