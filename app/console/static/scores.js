// What a classifier, a reward model or a reranker makes of the comparison's prompt.

import { call } from "./api.js";
import { cell, el } from "./dom.js";
import { plural } from "./format.js";

const MOST_LABELS = 8;
const MOST_ENTITIES = 200;

function row(name, score, label = null) {
  const isShare = score >= 0 && score <= 1;
  return el(
    "tr",
    {},
    el("th", { scope: "row", dir: "auto" }, name, label && el("span", { className: "tag" }, label)),
    cell("", isShare && el("meter", { value: score, "aria-hidden": "true" })),
    cell("score", score.toFixed(3)),
  );
}

function table(rows, most, noun) {
  const rest = rows.length > most && el("caption", {}, `and ${plural(rows.length - most, `more ${noun}`)}`);
  return el("table", { className: "scores" }, rest, el("tbody", {}, ...rows.slice(0, most)));
}

function byLabel(labels, scores) {
  const best = scores.map((score, n) => [labels[n], score]).sort((a, b) => b[1] - a[1]);
  return table(best.map(([label, score]) => row(label, score)), MOST_LABELS, "label");
}

/** Token classifiers get the plain prompt, so that their entities are parts of it. */
async function entities({ id, version }, prompt, signal) {
  const body = { inputs: prompt, parameters: { adapter_id: `${id}@${version}` } };
  const found = await call("POST", "classify", { body, signal });
  if (!found.length) return el("span", { className: "muted" }, "No entity was found.");
  return table(found.map((each) => row(each.word, each.score, each.entity_group)), MOST_ENTITIES, "span");
}

/** The reply, and its `view`. With a `document`, the `prompt` is its query. */
export async function score(model, { prompt, messages, document }, signal) {
  if (document) {
    const reply = await call("POST", "classify", { body: { model, query: prompt, input: document }, signal });
    return { ...reply, view: byLabel(reply.labels, reply.data[0].probs) };
  }
  const reply = await call("POST", "pooling", { body: { model, ...(messages ? { messages } : { input: prompt }) }, signal });
  const [{ data }] = reply.data;
  const ofTokens = Array.isArray(data[0]);
  return { ...reply, view: ofTokens ? await entities(reply.adapter, prompt, signal) : byLabel(reply.labels, data) };
}
