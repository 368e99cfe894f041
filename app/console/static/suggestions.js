// The ids and tags that the comparison's field offers. The server picks them, as it may hold thousands.

import { latestOnly, list } from "./api.js";
import { $, afterTyping, el, redraw } from "./dom.js";

const MOST = 10;

const field = $("#add-column").reference;
const nextSignal = latestOnly();

async function suggest() {
  const query = { prefix: field.value.trim().split("@")[0], limit: MOST };
  const page = await list(query, nextSignal()).catch(() => null); // the table of adapters reports failures
  const names = page?.adapters.flatMap(({ id, tags }) => [id, ...Object.keys(tags).map((tag) => `${id}@${tag}`)]);
  if (names) redraw(field.list, names.map((value) => el("option", { value })));
}

export function offerSuggestions() {
  field.onfocus = suggest;
  afterTyping(field, suggest);
}
