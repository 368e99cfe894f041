// One adapter: its record, its versions and where they are, and the changes that can be made to it.

import { adapterPath, call, download, latestOnly, lookUp } from "./api.js";
import { compare } from "./compare.js";
import { confirmed } from "./confirm.js";
import { $, cell, el, redraw, residency, setText, tag } from "./dom.js";
import { ago, bytes, isSplit, plural } from "./format.js";
import { drawReleases, readSplits } from "./releases.js";
import { askForUpload } from "./upload.js";

const MOST_LABELS = 12;

const panel = $("#detail");
const body = $("#detail-body");
const problem = $("#detail-problem");
const notice = $("#detail-notice");
const nextSignal = latestOnly();
let id = null;
let shown = null; // the record, once it has come
let readFailed = false; // a read's error goes with the next read that works; a change's error stays

export const shownId = () => id;

const announce = () => document.dispatchEvent(new Event("adapters-changed"));

export function showDetail(chosen, outcome = "") {
  [id, shown] = [chosen, null];
  panel.hidden = !id;
  $("#detail-title").textContent = id;
  problem.textContent = "";
  notice.textContent = outcome;
  body.replaceChildren(el("p", { className: "empty" }, "Loading…"));
  drawReleases(null);
  $(id ? "#detail-title" : "#filter").focus();
  announce();
}

const versionButton = (label, version, onclick) =>
  el("button", { "aria-label": `${label}: version ${version}`, "data-focus": label + version, onclick }, label);

const versionTable = (rows) =>
  el("div", { className: "versions" }, el("table", { "aria-label": "Versions" }, el("tbody", {}, ...rows)));

function versionRow(record, { version, created, source, digest }) {
  const places = (record.residency ?? []).filter((place) => place.version === version);
  const tiers = ["device", "host"].flatMap((tier) => {
    const replicas = places.filter((place) => place.tier === tier).map((place) => place.replica);
    const times = replicas.length > 1 && ` ×${replicas.length}`;
    return replicas.length ? [el("div", { title: replicas.join("\n") }, residency(tier), times)] : [];
  });
  const current = version === record.version;
  const names = Object.entries(record.tags).filter(([, to]) => (isSplit(to) ? version in to : version === to));
  const marks = [current && tag("current"), ...names.map(([name]) => tag(name, "good"))];
  return el(
    "tr",
    {},
    cell("", el("span", { title: `From ${source}\n${digest}` }, `v${version}`), ...marks),
    cell("shared", ...(tiers.length ? tiers : [residency(null)])),
    cell("wide muted", el("time", { title: created }, ago(created))),
    cell(
      "actions",
      digest !== record.digest && versionButton("Roll back", version, () => rollBack(version)),
      versionButton("Compare", version, () => compare(`${record.id}@${version}`)),
      versionButton("Export", version, () => save(record.id, version)),
    ),
  );
}

function describeHead({ kind, labels }) {
  const rest = labels.length > MOST_LABELS ? ` and ${labels.length - MOST_LABELS} more` : "";
  return `${kind.replace("_", " or ")}: ${labels.slice(0, MOST_LABELS).join(", ")}${rest}`;
}

function served(record) {
  const facts = {
    "Trained on": record.trained_on ?? "not recorded",
    Modules: record.modules.join(", "),
    ...(record.head && { Head: describeHead(record.head) }),
    Size: `rank ${record.rank}, ${bytes(record.bytes)}`,
    Source: record.source,
    Kept: plural(record.versions.length, "version"),
  };
  const versions = record.versions.toSorted((a, b) => b.version - a.version).map((one) => versionRow(record, one));
  return [
    ...record.warnings.map((warning) => el("p", { className: "warning" }, warning)),
    el("dl", {}, ...Object.entries(facts).flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)])),
    versionTable(versions),
  ];
}

function unloaded({ versions }) {
  const row = (version) =>
    el("tr", {}, cell("", `v${version}`), cell("actions", versionButton("Serve", version, () => serveAgain(version))));
  const state = "This adapter was unloaded, so requests for it are refused. These versions are kept.";
  return [el("p", { className: "muted" }, state), versionTable(versions.toSorted((a, b) => b - a).map(row))];
}

function draw(record, report) {
  shown = record;
  drawReleases(record, report);
  redraw(body, !record || record.damaged ? [] : record.unloaded ? unloaded(record) : served(record));
  $("#detail-upload").hidden = !record?.version;
  $("#detail-pin").hidden = !record?.digest;
  $("#detail-delete").hidden = !record;
  setText($("#detail-pin"), record?.pinned ? "Unpin" : "Pin");
}

export async function refreshDetail() {
  const signal = nextSignal();
  if (!id) return;
  try {
    const record = await lookUp(id, signal);
    draw(record, await readSplits(record, signal));
    if (!shown) throw new Error(`${id} has been deleted.`);
    if (readFailed) problem.textContent = "";
    readFailed = false;
  } catch (error) {
    if (signal.aborted) return;
    if (error.code === "store_damaged") draw({ id, damaged: true });
    else if (!shown) draw(null);
    readFailed = true;
    setText(problem, error.message);
  }
}

/** Applies only if what the user saw is still current. */
async function change(seen, method, request) {
  problem.textContent = notice.textContent = "";
  panel.ariaBusy = "true";
  try {
    await call(method, adapterPath(seen.id), { body: request, version: seen.etag ?? seen.version });
    if (method === "DELETE" && id === seen.id) return showDetail(null);
  } catch (error) {
    readFailed = false;
    problem.textContent = error.message;
  } finally {
    panel.ariaBusy = "false";
  }
  announce();
}

async function save(id, version) {
  problem.textContent = "";
  notice.textContent = `Fetching version ${version}…`;
  await download(id, version).catch((error) => (problem.textContent = error.message));
  notice.textContent = "";
}

async function rollBack(version) {
  const seen = shown;
  const consequence = `Its weights become version ${seen.version + 1}, which new requests for this id then use.`;
  if (await confirmed(`Roll ${seen.id} back to version ${version}?`, consequence, "Roll back")) {
    await change(seen, "PUT", { version });
  }
}

async function serveAgain(version) {
  const seen = shown;
  const consequence = `Its weights become version ${seen.version + 1}, and requests for this id are served again.`;
  if (await confirmed(`Serve version ${version} of ${seen.id}?`, consequence, "Serve")) {
    await change(seen, "PUT", { version });
  }
}

$("#detail-delete").onclick = async () => {
  const seen = shown;
  const tags = Object.keys(seen?.tags ?? {}).join(", ");
  const removed = `Every version is removed for good${tags && `, even those that are tagged (${tags})`}.`;
  const consequence = `${removed} Running requests finish, and new ones are refused.`;
  if (seen && (await confirmed(`Delete ${seen.id}?`, consequence, "Delete"))) await change(seen, "DELETE");
};
$("#detail-pin").onclick = () => shown && change(shown, "PUT", { pinned: !shown.pinned });
$("#detail-upload").onclick = () => shown && askForUpload(showDetail, shown);
$("#detail-close").onclick = () => showDetail(null);
document.addEventListener("adapters-changed", refreshDetail);
