// The dialog that asks for a key. A change of key reloads the page, so nothing that the last key saw stays on it.

import { call, keepKey, keptKey } from "./api.js";
import { $ } from "./dom.js";

const dialog = $("#key");
const form = $("form", dialog);
const problem = $(".problem", dialog);
const opener = $("#key-open");

export function askForKey(reason = "") {
  opener.hidden = false;
  form.forget.hidden = !keptKey();
  problem.textContent = reason;
  dialog.showModal();
}

function use(key) {
  keepKey(key);
  location.reload();
}

form.onsubmit = async (event) => {
  event.preventDefault();
  const key = form.key.value.trim();
  try {
    await call("GET", "status", { key });
    use(key);
  } catch (error) {
    problem.textContent = error.status === 401 ? "That key is not one of this server's." : error.message;
    form.key.select();
  }
};
form.forget.onclick = () => use(null);
form.cancel.onclick = () => dialog.close();
opener.onclick = () => askForKey();
opener.hidden = !keptKey();
