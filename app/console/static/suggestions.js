// The ids that the comparison's field offers. The server picks them, as it may hold thousands.

import { latestOnly, list } from "./api.js";
import { $, afterTyping, el, redraw } from "./dom.js";

const MOST = 10;

const field = $("#add-column").reference;
const nextSignal = latestOnly();

async function suggest() {
  const query = { prefix: field.value.trim(), limit: MOST };
  const page = await list(query, nextSignal()).catch(() => null); // the table of adapters reports failures
  if (page) redraw(field.list, page.adapters.map(({ id }) => el("option", { value: id })));
}

export function offerSuggestions() {
  field.onfocus = suggest;
  afterTyping(field, suggest);
}
