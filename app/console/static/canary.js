// The versions of a tag that is split, side by side, from GET /admin/splits.

import { el } from "./dom.js";
import { count, percent, plural, rate, sum } from "./format.js";

const NONE = ["–"];
const NO_ERROR = ["ok", "client_gone"]; // a client that leaves says nothing of the version

const duration = (seconds) => (seconds < 1 ? `${rate(seconds * 1000)} ms` : `${rate(seconds)} s`);

/** The mean, and the bucket that holds the 95th percentile. */
function spread({ bounds, counts, sum: total }, spell) {
  const all = sum(counts);
  if (!all) return NONE;
  const bucket = counts.findIndex((_, n) => sum(counts.slice(0, n + 1)) >= 0.95 * all);
  return [spell(total / all), bucket < bounds.length ? `p95 ≤ ${spell(bounds[bucket])}` : `p95 > ${spell(bounds.at(-1))}`];
}

function errors({ outcomes }) {
  const all = sum(Object.values(outcomes));
  const failed = Object.entries(outcomes).filter(([outcome]) => !NO_ERROR.includes(outcome));
  const causes = failed.map(([code, times]) => `${count(times)} ${code.replaceAll("_", " ")}`);
  return all ? [percent(sum(failed.map(([, times]) => times)), all), ...causes] : NONE;
}

function endings({ finish_reasons: reasons }) {
  const all = sum(Object.values(reasons));
  const sorted = Object.entries(reasons).sort(([, a], [, b]) => b - a);
  return all ? sorted.map(([reason, times]) => `${percent(times, all)} ${reason}`) : NONE;
}

const ROWS = {
  Requests: ({ outcomes }) => [count(sum(Object.values(outcomes)))],
  Errors: errors,
  "First token": (figures) => spread(figures.first_token_seconds, duration),
  "Per token": (figures) => spread(figures.token_seconds, duration),
  "Whole reply": (figures) => spread(figures.request_seconds, duration),
  "Reply tokens": (figures) => spread(figures.reply_tokens, rate),
  "Ended by": endings,
};

const figure = ([main, ...details]) => el("td", {}, main, ...details.map((detail) => el("small", {}, detail)));

function source(tag, report) {
  if (report.problem) return el("p", { className: "warning" }, `The figures cannot be read. ${report.problem}`);
  if (report.uncounted.includes(tag)) {
    return el("p", { className: "warning" }, "Requests are not all counted: other splits fill --max-adapter-labels.");
  }
  return el("small", {}, `Means, as counted by ${plural(report.replicas.length, "replica")} since these versions were split.`);
}

/** `settle` gets the version that is to have all the requests. Giving them back to the oldest undoes the split. */
export function canary(id, tag, weights, report, settle) {
  const versions = Object.keys(weights);
  const all = sum(Object.values(weights));
  const heading = (version) => el("th", { scope: "col" }, `v${version}`, el("small", {}, percent(weights[version], all)));
  const row = ([name, read]) => {
    const cells = versions.map((version) => report.tags?.[tag]?.[version]).map((own) => figure(own ? read(own) : NONE));
    return el("tr", {}, el("th", { scope: "row" }, name), ...cells);
  };
  const choice = (version, n) => {
    const verb = n ? "Promote" : "Undo";
    const label = `${verb}: all of ${tag} to version ${version}`;
    const properties = { className: n ? "primary" : "", title: label, "aria-label": label, "data-focus": label };
    return el("td", {}, el("button", { ...properties, onclick: () => settle(Number(version)) }, verb));
  };
  const table = el(
    "table",
    { "aria-label": `Versions of ${tag}` },
    el("thead", {}, el("tr", {}, el("td"), ...versions.map(heading))),
    el("tbody", {}, ...Object.entries(ROWS).map(row), el("tr", {}, el("td"), ...versions.map(choice))),
  );
  return el("div", { className: "canary" }, el("h3", {}, `${id}@${tag}`), el("div", {}, table), source(tag, report));
}
