// Keeps the page up to date while it is in view.

import { allowListing, drawTokensPerStep, refreshAdapters } from "./adapters.js";
import { call, keptKey } from "./api.js";
import { refreshDetail, showDetail } from "./detail.js";
import { $, setText } from "./dom.js";
import { count } from "./format.js";
import { askForKey } from "./key.js";
import { offerSuggestions } from "./suggestions.js";
import { drawTiles } from "./tiles.js";
import { askForUpload } from "./upload.js";

const STATUS_PERIOD = 1000; // ms
const ADAPTERS_PERIOD = 4000; // longer, as a listing reads the store
const PATIENCE = 10000;

let latest = null; // the status, while the server gives it
let locked = false;

function showState(name, tone, problem = "") {
  setText($("#state"), name);
  $("#state").className = `dot ${tone}`;
  setText($("#status-problem"), problem);
  $("#tiles").classList.toggle("stale", !latest);
}

async function refreshStatus() {
  const wasUp = latest;
  try {
    latest = await call("GET", "status", { signal: AbortSignal.timeout(PATIENCE) });
  } catch (error) {
    latest = null;
    if (error.status !== 401) return showState(error.status ? "Not ready" : "No answer", "bad", error.message);
    locked = $("main").classList.toggle("locked", true);
    showState("Locked", "bad", "This server needs a key. Choose Key, above, to give one.");
    return askForKey(keptKey() ? "The server no longer takes the key that this tab kept." : "");
  }
  setText($("#model"), `${latest.model} · context of ${count(latest.max_context)} tokens`);
  if (latest.store_reachable) showState("Serving", "good");
  else showState("No store", "bad", "The store is unreachable. The versions that were last seen are served.");
  drawTiles(latest);
  drawTokensPerStep(latest);
  if (wasUp) return;
  allowListing(latest.admin);
  if (latest.admin) offerSuggestions();
  refreshLists();
}

const refreshLists = () => latest?.admin && Promise.all([refreshAdapters(), refreshDetail()]);

async function poll(refresh, period) {
  while (!locked) {
    if (!document.hidden) await refresh();
    await new Promise((resolve) => setTimeout(resolve, period));
  }
}

$("#upload-open").onclick = () => askForUpload(showDetail, { id: latest?.prefixes[0] ?? "" });
poll(refreshStatus, STATUS_PERIOD);
poll(refreshLists, ADAPTERS_PERIOD);
