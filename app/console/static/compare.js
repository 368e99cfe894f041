// One prompt through the base model and the chosen adapters. The choice is kept in the URL, as ?compare=ID.

import { Answer } from "./answer.js";
import { $ } from "./dom.js";

const MAX_ADAPTERS = 4; // a browser opens six connections to a host: these, the base model's, and one for the rest

const form = $("#ask");
const adder = $("#add-column");
const problem = $("#compare-problem");
const answers = new Map();
let running = false;

function changed() {
  const chosen = [...answers.keys()].filter(Boolean).map((reference) => ["compare", reference]);
  const url = new URL(location);
  url.search = new URLSearchParams(chosen);
  history.replaceState(null, "", url);
  problem.textContent = "";
}

function remove(reference) {
  answers.get(reference).stop();
  answers.get(reference).element.remove();
  answers.delete(reference);
  changed();
  form.prompt.focus();
}

function add(reference) {
  if (answers.has(reference)) return;
  if (answers.size > MAX_ADAPTERS) {
    problem.textContent = `${MAX_ADAPTERS} adapters can be compared at once. Remove one to add ${reference}.`;
    return;
  }
  answers.set(reference, new Answer(reference, () => remove(reference)));
  $("#answers").append(answers.get(reference).element);
  changed();
}

export function compare(reference) {
  add(reference);
  $("#compare").scrollIntoView({ block: "nearest" });
}

function setRunning(now) {
  running = now;
  form.run.textContent = running ? "Stop" : "Run";
  form.run.formNoValidate = running;
}

form.onsubmit = async (event) => {
  event.preventDefault();
  if (running) return answers.forEach((answer) => answer.stop());
  const prompt = form.prompt.value.toWellFormed();
  const input = {
    prompt,
    messages: form.chat.checked && [{ role: "user", content: prompt }],
    document: form.ranks.checked && form.document.value.toWellFormed(),
  };
  const options = {
    temperature: form.temperature.valueAsNumber,
    max_new_tokens: form.tokens.valueAsNumber,
    skip_special_tokens: false, // some models mark their reasoning with them, which would else run into the answer
    seed: Math.floor(Math.random() * 2 ** 31), // one for all, so that the columns differ by their weights alone
  };
  setRunning(true);
  await Promise.all([...answers.values()].map((answer) => answer.run(input, options)));
  setRunning(false);
};

form.ranks.onchange = () => {
  form.document.hidden = form.document.disabled = !form.ranks.checked;
};

form.prompt.onkeydown = form.document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.run.click();
};

adder.onsubmit = (event) => {
  event.preventDefault();
  const reference = adder.reference.value.trim();
  if (reference) add(reference);
  adder.reset();
};

for (const reference of [null, ...new URLSearchParams(location.search).getAll("compare").filter(Boolean)]) add(reference);
