// One column of the comparison: the base model's or an adapter's reply, as it streams.

import { generate } from "./api.js";
import { el } from "./dom.js";
import { count, plural, rate } from "./format.js";

export class Answer {
  /** `reference` is ID, ID@VERSION, or null for the base model. */
  constructor(reference, onRemove) {
    this.reference = reference;
    const name = reference ?? "Base model";
    this.version = el("span", { className: "tag" });
    this.text = el("p", { className: "reply", dir: "auto" });
    this.problem = el("p", { className: "problem", role: "alert" });
    this.figures = el("small");
    const remove = { className: "quiet", "aria-label": `Remove ${name}`, onclick: onRemove };
    const header = el("header", {}, el("h3", {}, name), this.version, reference && el("button", remove, "✕"));
    this.element = el("article", { "aria-label": name }, header, this.text, this.problem, this.figures);
  }

  async run(request) {
    const { signal } = (this.controller = new AbortController());
    for (const part of [this.version, this.text, this.problem, this.figures]) part.replaceChildren();
    this.element.ariaBusy = "true";
    const start = performance.now();
    let first;
    let tokens = 0;
    try {
      for await (const event of generate({ ...request, adapter_id: this.reference }, signal)) {
        const now = performance.now();
        tokens += event.output_ids.length;
        first ??= { now, tokens };
        const figures = [plural(tokens, "token"), `first in ${count(first.now - start)} ms`];
        if (now > first.now) figures.push(`${rate(((tokens - first.tokens) * 1000) / (now - first.now))}/s`);
        this.figures.textContent = figures.join(" · ");
        this.text.append(event.text);
        if (event.finish_reason === "length") this.text.append(el("span", { className: "cut", title: "Max tokens" }));
        if (event.adapter) this.version.textContent = `v${event.adapter.version}`;
      }
    } catch (error) {
      if (signal.aborted) this.figures.textContent = `Stopped after ${plural(tokens, "token")}`;
      else this.problem.textContent = error.message;
    }
    this.element.ariaBusy = "false";
  }

  stop() {
    this.controller?.abort();
  }
}
