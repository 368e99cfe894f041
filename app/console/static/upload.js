// The dialog that registers an adapter, from a folder on this computer or a source that the server reads.

import names from "./adapter-files.js";
import { adapterPath, call, upload } from "./api.js";
import { $ } from "./dom.js";

const MAX_NAMES = 200; // the server takes 256 files

const dialog = $("#upload");
const form = $("form", dialog);
const problem = $(".problem", dialog);
const progress = $("progress", dialog);
let opened; // the arguments of askForUpload
let offered; // the id that the form filled in; one that the user typed is left alone
let sending;

/** `onDone` gets the id. With a `version`, the upload is the next one of `id`, unless another came meanwhile. */
export function askForUpload(onDone, { id, version }) {
  opened = { onDone, id, version };
  form.reset();
  form.adapter.value = offered = id;
  form.adapter.readOnly = Boolean(version);
  problem.textContent = "";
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
      if (path === names.config || path === weights || side.test(path)) parts.append("files", file, path);
    }
  } else {
    // From the names alone, the server says what the folder is instead.
    for (const name of [...top.keys()].slice(0, MAX_NAMES)) parts.append("files", new Blob(), name);
  }
  return parts;
}

function register(signal) {
  const path = adapterPath(form.adapter.value.trim());
  const [source, files] = [form.source.value.trim(), [...form.folder.files]];
  if (source) return call("PUT", path, { body: { source }, version: opened.version, signal });
  if (!files.length) throw new Error("Choose a folder that has files, or name a source.");
  const onprogress = ({ loaded, total }) => {
    if (loaded < total) progress.value = loaded / total;
    else progress.removeAttribute("value"); // the server is checking it
  };
  return upload(path, partsOf(files), { version: opened.version, signal, onprogress });
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (!progress.hidden) return;
  const { signal } = (sending = new AbortController());
  problem.textContent = "";
  progress.removeAttribute("value");
  progress.hidden = false;
  try {
    const { id } = await register(signal);
    dialog.close();
    opened.onDone(id);
  } catch (error) {
    if (!signal.aborted) problem.textContent = error.message;
  }
  progress.hidden = true;
};

form.folder.onchange = () => {
  form.source.value = "";
  const folder = form.folder.files[0]?.webkitRelativePath.split("/")[0];
  if (folder && !opened.version && form.adapter.value === offered) form.adapter.value = offered = opened.id + folder;
};
form.source.oninput = () => (form.folder.value = "");
form.cancel.onclick = () => dialog.close();
dialog.onclose = () => sending?.abort();
