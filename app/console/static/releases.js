// The chosen adapter's tags and labels, and the changes to them.

import { adapterPath, call } from "./api.js";
import { canary } from "./canary.js";
import { confirmed } from "./confirm.js";
import { $, el, redraw } from "./dom.js";
import { isSplit, spellTarget } from "./format.js";

const problem = $("#detail-problem");
const notice = $("#detail-notice");
const tagForm = $("#tag form");
const labelForm = $("#label form");
let shown = null; // the record on the page. Buttons outlive the one that they were drawn for, so they read this

/** Applies only if nothing has changed since `seen`. Returns the new record, or else puts the error in `place`. */
async function edit(seen, body, place = problem) {
  place.textContent = problem.textContent = notice.textContent = "";
  try {
    const record = await call("PUT", adapterPath(seen.id), { body, version: seen.etag });
    if (shown?.id === record.id) shown = { ...shown, ...record }; // so that the next edit need not wait for a reading
    return record;
  } catch (error) {
    if (error.code === "version_mismatch") place.closest("dialog")?.close(); // to show what is there now
    (error.code === "version_mismatch" ? problem : place).textContent = error.message;
  } finally {
    document.dispatchEvent(new Event("adapters-changed"));
  }
}

/** It asks nothing first, so it offers the way back. */
async function move(seen, tag, target, place) {
  const record = await edit(seen, { tags: { [tag]: target } }, place);
  if (!record || shown?.id !== seen.id) return record;
  notice.textContent = `${tag} is now ${spellTarget(record.tags[tag])}.`;
  if (Object.hasOwn(seen.tags, tag) && record.etag !== seen.etag) {
    const putBack = () => move(record, tag, seen.tags[tag]).then(leave);
    notice.append(el("button", { onclick: putBack }, "Put it back"));
  }
  return record;
}

/** For a button that has gone with its own change. */
const leave = (record) => record && $("#detail-title").focus();

function open(form, submit) {
  const dialog = form.parentElement;
  const place = $(".problem", form);
  place.textContent = "";
  form.cancel.onclick = () => dialog.close();
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (await submit(place)) dialog.close();
  };
  dialog.showModal();
}

function askForTag(tag = "") {
  const seen = shown;
  const { first, second, share } = tagForm;
  const options = () => seen.versions.toReversed().map(({ version }) => new Option(`Version ${version}`, version));
  first.replaceChildren(...options());
  second.replaceChildren(new Option("None", ""), ...options());
  tagForm.reset();
  const target = tag ? seen.tags[tag] : seen.version;
  if (isSplit(target)) {
    const [[one, kept], [other, tried]] = Object.entries(target);
    [first.value, second.value, share.value] = [one, other, Number(((100 * tried) / (kept + tried || 1)).toFixed(4))];
  } else first.value = target;
  tagForm.tag.value = tag;
  tagForm.tag.readOnly = Boolean(tag);
  second.onchange = () => (share.disabled = !second.value);
  second.onchange();
  open(tagForm, (place) => {
    const split = { [first.value]: Number((100 - share.valueAsNumber).toFixed(4)), [second.value]: share.valueAsNumber };
    const alone = !second.value || second.value === first.value;
    return move(seen, tagForm.tag.value.trim(), alone ? Number(first.value) : split, place);
  });
}

function askForLabel(name = "") {
  const seen = shown;
  labelForm.label.value = name;
  labelForm.label.readOnly = Boolean(name);
  labelForm.text.value = name ? seen.labels[name] : "";
  open(labelForm, (place) => edit(seen, { labels: { [name || labelForm.label.value.trim()]: labelForm.text.value } }, place));
}

async function removeTag(tag) {
  const seen = shown;
  const consequence = `Requests for ${seen.id}@${tag} are then refused, and its versions may be retired.`;
  if (await confirmed(`Remove the tag ${tag}?`, consequence, "Remove")) leave(await edit(seen, { tags: { [tag]: null } }));
}

const removeLabel = (name) => edit(shown, { labels: { [name]: null } }).then(leave);

function item(kind, name, value, actions) {
  const button = ([verb, act]) => {
    const label = `${verb} the ${kind} ${name}`;
    return el("button", { "aria-label": label, "data-focus": label, onclick: () => act(name) }, verb);
  };
  const text = el("span", {}, el("strong", {}, name), " ", el("bdi", {}, value));
  return el("li", {}, text, el("span", { className: "actions" }, ...Object.entries(actions).map(button)));
}

/** The figures of the record's splits, if it has any. Without them, the splits can still be ended. */
export async function readSplits(record, signal) {
  if (!Object.values(record?.tags ?? {}).some(isSplit)) return null;
  return call("GET", `admin/splits?${new URLSearchParams({ id: record.id })}`, { signal }).catch((error) => {
    if (signal.aborted) throw error;
    return { problem: error.message };
  });
}

export function drawReleases(record, report) {
  shown = record?.tags ? record : null;
  const [tags, labels] = [shown?.tags, shown?.labels].map((each) => Object.entries(each ?? {}));
  const split = ([tag, weights]) => canary(shown.id, tag, weights, report, (to) => move(shown, tag, to).then(leave));
  $("#releases").hidden = !shown;
  redraw($("#splits"), tags.filter(([, target]) => isSplit(target)).map(split));
  redraw($("#tags"), tags.map(([tag, to]) => item("tag", tag, spellTarget(to), { Move: askForTag, Remove: removeTag })));
  redraw($("#labels"), labels.map(([name, text]) => item("label", name, text, { Edit: askForLabel, Remove: removeLabel })));
}

$("#tag-open").onclick = () => askForTag();
$("#label-open").onclick = () => askForLabel();
