// Asks before a change that reaches every client of the server.

import { $ } from "./dom.js";

const dialog = $("#confirm");

export function confirmed(title, consequence, verb) {
  $("h2", dialog).textContent = title;
  $("p", dialog).textContent = consequence;
  $("[value=yes]", dialog).textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  // The event comes late, so one that arrives while the dialog is open is that of the question before.
  return new Promise((resolve) => (dialog.onclose = () => dialog.open || resolve(dialog.returnValue === "yes")));
}
