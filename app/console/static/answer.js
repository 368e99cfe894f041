// One column of the comparison: the base model's or an adapter's reply as it streams, or its scores.

import { generate } from "./api.js";
import { el } from "./dom.js";
import { count, plural, rate } from "./format.js";
import { score } from "./scores.js";

const WRONG_ROUTE = "wrong_route";

export class Answer {
  /** `reference` is ID, ID@VERSION, or null for the base model. */
  constructor(reference, onRemove) {
    this.reference = reference;
    const name = reference ?? "Base model";
    this.version = el("span", { className: "tag" });
    this.text = el("div", { className: "reply", dir: "auto" });
    this.problem = el("p", { className: "problem", role: "alert" });
    this.figures = el("small");
    const remove = { className: "quiet", "aria-label": `Remove ${name}`, onclick: onRemove };
    const header = el("header", {}, el("h3", {}, name), this.version, reference && el("button", remove, "✕"));
    this.element = el("article", { "aria-label": name }, header, this.text, this.problem, this.figures);
  }

  /** `input` has the `prompt`, and may have it as `messages` too, or a `document` to rank for it. */
  async run(input, options) {
    const { signal } = (this.controller = new AbortController());
    for (const part of [this.version, this.text, this.problem, this.figures]) part.replaceChildren();
    this.element.ariaBusy = "true";
    this.tokens = 0;
    try {
      if (input.document) await this.score(input, signal);
      else await this.writeOrScore(input, options, signal);
    } catch (error) {
      if (signal.aborted) this.figures.textContent = `Stopped after ${plural(this.tokens, "token")}`;
      else if (error.code === WRONG_ROUTE) this.figures.textContent = "It does not rank documents.";
      else this.problem.textContent = error.message;
    }
    this.element.ariaBusy = "false";
  }

  /** Only the server can say which it does: a key that cannot read the adapter's record may still use it. */
  async writeOrScore(input, options, signal) {
    const { prompt, messages } = input;
    try {
      await this.write({ ...(messages ? { messages } : { prompt }), ...options }, signal);
    } catch (error) {
      if (error.code !== WRONG_ROUTE) throw error;
      await this.score(input, signal);
    }
  }

  async write(request, signal) {
    const start = performance.now();
    let first;
    for await (const event of generate({ ...request, adapter_id: this.reference }, signal)) {
      const now = performance.now();
      const tokens = (this.tokens += event.output_ids.length);
      first ??= { now, tokens };
      const figures = [plural(tokens, "token"), `first in ${count(first.now - start)} ms`];
      if (now > first.now) figures.push(`${rate(((tokens - first.tokens) * 1000) / (now - first.now))}/s`);
      this.figures.textContent = figures.join(" · ");
      this.text.append(event.text);
      if (event.finish_reason === "length") this.text.append(el("span", { className: "cut", title: "Max tokens" }));
      if (event.adapter) this.version.textContent = `v${event.adapter.version}`;
    }
  }

  async score(input, signal) {
    const start = performance.now();
    const { view, adapter, usage } = await score(this.reference, input, signal);
    this.text.append(view);
    this.figures.textContent = `${plural(usage.prompt_tokens, "token")} scored in ${count(performance.now() - start)} ms`;
    if (adapter) this.version.textContent = `v${adapter.version}`;
  }

  stop() {
    this.controller?.abort();
  }
}
