// One adapter: its record, its versions and where they are, and the changes that can be made to it.

import { adapterPath, call, latestOnly } from "./api.js";
import { compare } from "./compare.js";
import { confirmed } from "./confirm.js";
import { $, cell, el, redraw, residency, setText, tag } from "./dom.js";
import { ago, bytes, plural } from "./format.js";
import { askForUpload } from "./upload.js";

const panel = $("#detail");
const body = $("#detail-body");
const problem = $("#detail-problem");
const nextSignal = latestOnly();
let id = null;
let shown = null; // the record, once it has come
let readFailed = false; // a read's error goes with the next read that works; a change's error stays

export const shownId = () => id;

const announce = () => document.dispatchEvent(new Event("adapters-changed"));

export function showDetail(chosen) {
  [id, shown] = [chosen, null];
  panel.hidden = !id;
  $("#detail-title").textContent = id;
  problem.textContent = "";
  body.replaceChildren(el("p", { className: "empty" }, "Loading…"));
  $(id ? "#detail-title" : "#filter").focus();
  announce();
}

function versionRow(record, { version, created, source, digest }) {
  const button = (label, onclick) =>
    el("button", { "aria-label": `${label}: version ${version}`, "data-focus": label + version, onclick }, label);
  const places = (record.residency ?? []).filter((place) => place.version === version);
  const tiers = ["device", "host"].flatMap((tier) => {
    const replicas = places.filter((place) => place.tier === tier).map((place) => place.replica);
    const times = replicas.length > 1 && ` ×${replicas.length}`;
    return replicas.length ? [el("div", { title: replicas.join("\n") }, residency(tier), times)] : [];
  });
  const current = version === record.version;
  return el(
    "tr",
    {},
    cell("", el("span", { title: `From ${source}\n${digest}` }, `v${version}`), current && tag("current")),
    cell("shared", ...(tiers.length ? tiers : [residency(null)])),
    cell("wide muted", el("time", { title: created }, ago(created))),
    cell(
      "actions",
      digest !== record.digest && button("Roll back", () => rollBack(version)),
      button("Compare", () => compare(`${record.id}@${version}`)),
    ),
  );
}

function draw(record) {
  const facts = {
    "Trained on": record.trained_on ?? "not recorded",
    Modules: record.modules.join(", "),
    Size: `rank ${record.rank}, ${bytes(record.bytes)}`,
    Source: record.source,
    Kept: plural(record.versions.length, "version"),
  };
  const versions = record.versions.toSorted((a, b) => b.version - a.version).map((one) => versionRow(record, one));
  const scrolled = $(".versions", body)?.scrollTop;
  redraw(body, [
    ...record.warnings.map((warning) => el("p", { className: "warning" }, warning)),
    el("dl", {}, ...Object.entries(facts).flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)])),
    el("div", { className: "versions" }, el("table", { "aria-label": "Versions" }, el("tbody", {}, ...versions))),
  ]);
  $(".versions", body).scrollTop = scrolled;
  setText($("#detail-pin"), record.pinned ? "Unpin" : "Pin");
}

export async function refreshDetail() {
  const signal = nextSignal();
  if (!id) return;
  try {
    draw((shown = await call("GET", adapterPath(id), { signal })));
    if (readFailed) problem.textContent = "";
    readFailed = false;
  } catch (error) {
    if (signal.aborted) return;
    if (error.status === 404) shown = null;
    if (!shown) body.replaceChildren();
    readFailed = true;
    setText(problem, error.message);
  }
}

/** Applies only if the version that the user saw is still current. */
async function change(seen, method, request) {
  problem.textContent = "";
  panel.ariaBusy = "true";
  try {
    await call(method, adapterPath(seen.id), { body: request, version: seen.version });
    if (method === "DELETE" && id === seen.id) return showDetail(null);
  } catch (error) {
    readFailed = false;
    problem.textContent = error.message;
  } finally {
    panel.ariaBusy = "false";
  }
  announce();
}

async function rollBack(version) {
  const seen = shown;
  const consequence = `Its weights become version ${seen.version + 1}, which new requests for this id then use.`;
  if (await confirmed(`Roll ${seen.id} back to version ${version}?`, consequence, "Roll back")) {
    await change(seen, "PUT", { version });
  }
}

$("#detail-delete").onclick = async () => {
  const seen = shown;
  const consequence = "Every version is removed for good. Running requests finish, and new ones get 404.";
  if (seen && (await confirmed(`Delete ${seen.id}?`, consequence, "Delete"))) await change(seen, "DELETE");
};
$("#detail-pin").onclick = () => shown && change(shown, "PUT", { pinned: !shown.pinned });
$("#detail-upload").onclick = () => shown && askForUpload(showDetail, shown);
$("#detail-close").onclick = () => showDetail(null);
document.addEventListener("adapters-changed", refreshDetail);
