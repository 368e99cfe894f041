// The dialog that registers an adapter, from a folder on this computer or a source that the server reads.

import names from "./adapter-files.js";
import { adapterPath, call, lookUp, upload } from "./api.js";
import { confirmed } from "./confirm.js";
import { $ } from "./dom.js";

const MAX_NAMES = 200; // the server takes 256 files
const STALLED = 500; // ms. A browser reports progress several times within this, unless there is none

const dialog = $("#upload");
const form = $("form", dialog);
const problem = $(".problem", dialog);
const notice = $(".notice", dialog);
const progress = $("progress", dialog);
let opened; // the arguments of askForUpload
let offered; // the id that the form filled in; one that the user typed is left alone
let attempt = null; // from Register until the outcome

/** `onDone` gets the id and a sentence on the outcome. With a `version`, the upload is the next one of `id`. */
export function askForUpload(onDone, { id, version = 0 }) {
  if (!attempt) {
    opened = { onDone, id, version };
    form.reset();
    form.adapter.value = offered = id;
    form.adapter.readOnly = Boolean(version);
    $("small", dialog).textContent = version ? `This becomes version ${version + 1}, which new requests then use.` : "";
    problem.textContent = notice.textContent = "";
  }
  dialog.showModal();
}

/** A trainer's folder can also hold gigabytes of checkpoints and optimizer state, which stay here. */
function partsOf(files) {
  const top = new Map(files.map((file) => [file.webkitRelativePath.split("/")[1], file]));
  const weights = names.weights.find((name) => top.has(name));
  const parts = new FormData();
  if (weights && top.has(names.config)) {
    const side = new RegExp(`^(?:${names.side})$`);
    for (const file of files) {
      const path = file.webkitRelativePath.split("/").slice(1).join("/");
      const ofHead = names.head.includes(path) && file.size <= names.headBytes;
      if (path === names.config || path === weights || side.test(path) || ofHead) parts.append("files", file, path);
    }
  } else {
    // From the names alone, the server says what the folder is instead.
    for (const name of [...top.keys()].slice(0, MAX_NAMES)) parts.append("files", new Blob(), name);
  }
  return parts;
}

/** Asks, unless the id is as the dialog took it to be: free, or at the version that it was opened on. */
async function agreed(id, current) {
  if ((current?.version ?? 0) === opened.version) return true;
  if (!current) return confirmed(`${id} was deleted meanwhile`, "This upload registers it again.", "Register again");
  const next = current.version + 1;
  const state = current.unloaded ? "is unloaded, and its versions are kept" : `is already at version ${current.version}`;
  const consequence = `This upload becomes version ${next}, which new requests for this id then use.`;
  return confirmed(`${id} ${state}`, consequence, `Register version ${next}`);
}

/** Returns the new record, or null if the user thought better of it. */
async function register({ signal }) {
  const [id, source, files] = [form.adapter.value.trim(), form.source.value.trim(), [...form.folder.files]];
  if (!source && !files.length) throw new Error("Choose a folder that has files, or name a source.");
  const current = await lookUp(id, signal);
  if (!(await agreed(id, current)) || signal.aborted) return null;
  const version = current?.version ?? 0;
  attempt.sent = Boolean(source);
  if (source) return call("PUT", adapterPath(id), { body: { source }, version });
  const onprogress = ({ loaded, total }) => {
    attempt.sent = loaded >= total;
    if (attempt.sent) progress.removeAttribute("value"); // the server is checking it
    else progress.value = loaded / total;
    if (attempt.cancelled) stop(attempt);
  };
  attempt.sending = true;
  return upload(adapterPath(id), partsOf(files), { version, signal, onprogress });
}

function outcome({ version, unchanged }) {
  const late = attempt.cancelled ? "It was too late to cancel. " : "";
  if (unchanged) return `${late}No new version was made: version ${version} already has these files.`;
  return `${late}Registered as version ${version}, which new requests now use.`;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (attempt) return;
  const controller = new AbortController();
  attempt = { controller, sending: false, sent: false, cancelled: false };
  problem.textContent = "";
  progress.removeAttribute("value");
  progress.hidden = false;
  try {
    const record = await register(controller);
    if (record) {
      dialog.close();
      opened.onDone(record.id, outcome(record));
    }
  } catch (error) {
    if (!controller.signal.aborted) {
      problem.textContent = error.message;
      if (!dialog.open) dialog.showModal();
    }
  }
  attempt = null;
  progress.hidden = true;
  notice.textContent = "";
  form.cancel.textContent = "Cancel";
};

/** The server registers what it has been sent in whole, even if the connection then closes. */
function stop({ sent, controller }) {
  if (sent) {
    notice.textContent = "It is too late to cancel: the server has what it needs. The outcome will be shown.";
    form.cancel.textContent = "Close";
  } else {
    dialog.close();
    controller.abort();
  }
}

function cancel() {
  const pending = attempt;
  if (!pending || (pending.cancelled && pending.sent)) return dialog.close();
  pending.cancelled = true;
  // The last report of progress may be old, so the next one decides.
  if (pending.sending && !pending.sent) setTimeout(() => attempt === pending && stop(pending), STALLED);
  else stop(pending);
}

form.folder.onchange = () => {
  form.source.value = "";
  const folder = form.folder.files[0]?.webkitRelativePath.split("/")[0];
  if (folder && !opened.version && form.adapter.value === offered) form.adapter.value = offered = opened.id + folder;
};
form.source.oninput = () => (form.folder.value = "");
form.cancel.onclick = cancel;
dialog.oncancel = (event) => {
  event.preventDefault();
  cancel();
};
