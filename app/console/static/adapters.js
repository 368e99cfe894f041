// The table of adapters, a page at a time.

import { latestOnly, list } from "./api.js";
import { compare } from "./compare.js";
import { showDetail, shownId } from "./detail.js";
import { $, afterTyping, cell, el, redraw, residency, setText, tag } from "./dom.js";
import { ago, bytes, isSplit } from "./format.js";

const PAGE = 10;

const filter = $("#filter");
const labelFilter = $("#label-filter");
const note = $("#adapters-note");
const problem = $("#adapters-problem");
const nextSignal = latestOnly();
let cursors = [""]; // of each page up to the one shown
let next = null;
let tokensPerStep = new Map();

const stepFigure = (id) => tokensPerStep.get(id)?.toFixed(2) ?? "–";

const link = (id) => el("button", { className: "link", "data-focus": id, onclick: () => showDetail(id) }, id);

/** An id that is in the store, and is not served. */
const unservedRow = (id, state) =>
  el("tr", { "aria-current": id === shownId() }, el("td", { className: "id", colSpan: 8 }, link(id), state));

function row({ id, version, rank, bytes: size, tier, created, pinned, warnings, tags }) {
  const split = Object.values(tags).some(isSplit);
  const add = { "aria-label": `Compare ${id}`, "data-focus": `compare ${id}`, onclick: () => compare(id) };
  return el(
    "tr",
    { "aria-current": id === shownId() },
    cell("id", link(id), pinned && tag("pinned"), warnings.length > 0 && tag("warning"), split && tag("split", "good")),
    cell("number", version),
    cell("number wide", rank),
    cell("number wide", bytes(size)),
    el("td", { className: "number wide speculation", "data-id": id }, stepFigure(id)),
    cell("shared", residency(tier)),
    cell("wide muted", el("time", { title: created }, ago(created))),
    cell("actions", el("button", add, "Compare")),
  );
}

function rowsOf({ adapters, unloaded = [], damaged = [] }) {
  const rows = [
    ...adapters.map((record) => [record.id, row(record)]),
    ...unloaded.map(({ id }) => [id, unservedRow(id, tag("unloaded", "host"))]),
    ...damaged.map((id) => [id, unservedRow(id, tag("damaged", "bad"))]),
  ];
  return rows.sort(([a], [b]) => (a < b ? -1 : 1)).map(([, element]) => element);
}

function draw(rows, emptyNote) {
  redraw($("#adapters tbody"), rows);
  $("#adapters table").hidden = !rows.length;
  setText(note, emptyNote);
  $("#pages").hidden = cursors.length === 1 && !next;
  setText($("#pages small"), `Page ${cursors.length}`);
  $("#previous").ariaDisabled = cursors.length === 1; // `disabled` would take the keyboard's place away
  $("#next").ariaDisabled = !next;
}

export async function refreshAdapters() {
  const signal = nextSignal();
  const [prefix, label] = [filter.value.trim(), labelFilter.value];
  try {
    const page = await list({ prefix, ...(label && { label }), cursor: cursors.at(-1), limit: PAGE }, signal);
    const rows = rowsOf(page);
    const empty = !rows.length;
    if (empty && cursors.length > 1) return turnTo(cursors.slice(0, -1)); // its last row was deleted
    next = page.next;
    const none = "No adapters yet. Upload a folder that PEFT saved, or run: loramux adapters add ID FOLDER";
    const unmatched = label ? `None of these ids has the label “${label}”.` : prefix && `No id starts with “${prefix}”.`;
    draw(rows, empty ? unmatched || none : "");
    setText(problem, "");
  } catch (error) {
    if (signal.aborted) return;
    setText(note, "");
    setText(problem, error.message);
  }
}

function turnTo(page) {
  [cursors, next] = [page, null];
  return refreshAdapters();
}

/** The status has these figures only with --speculate, and the column is hidden without. */
export function drawTokensPerStep({ speculation }) {
  tokensPerStep = new Map(Object.entries(speculation ?? {}).map(([id, { tokens, steps }]) => [id, tokens / steps]));
  $("#adapters").classList.toggle("speculates", Boolean(speculation));
  for (const place of document.querySelectorAll("td.speculation")) setText(place, stepFigure(place.dataset.id));
}

/** A key that can only generate may not list. */
export function allowListing(allowed) {
  $("#adapters-tools").hidden = !allowed;
  if (!allowed) draw([], "This key can only generate. To compare an adapter, type its id above.");
}

for (const field of [filter, labelFilter]) afterTyping(field, () => turnTo([""]));
$("#next").onclick = () => next && turnTo([...cursors, next]);
$("#previous").onclick = () => cursors.length > 1 && turnTo(cursors.slice(0, -1));
document.addEventListener("adapters-changed", refreshAdapters);
