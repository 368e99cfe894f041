// Calls to the server. Paths are relative, so the console also works behind a proxy that adds a prefix.

import { inPageWords } from "./wording.js";

const KEY = "loramux-key";
const DATA = "data: ";
const SAVING = 60000; // ms that the browser has to start saving a download

export const keptKey = () => sessionStorage.getItem(KEY);

export const keepKey = (key) => (key ? sessionStorage.setItem(KEY, key) : sessionStorage.removeItem(KEY));

/** A failed call. The status is 0 if nothing answered. */
export class Problem extends Error {
  constructor(status, detail, code) {
    super(inPageWords(code, detail));
    this.status = status;
    this.code = code;
  }
}

function refusal(status, text) {
  try {
    const { detail, code, error } = JSON.parse(text);
    if (detail) return new Problem(status, detail, code);
    if (error?.message) return new Problem(status, error.message, error.code); // the routes for scores have OpenAI's shape
  } catch {
    // a proxy's error page
  }
  return new Problem(status, `The answer was HTTP ${status}, and not from loramux. Check any proxy in front of it.`);
}

function headersFor(key, version) {
  const headers = {};
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  if (version) headers["If-Match"] = `"${version}"`;
  if (version === 0) headers["If-None-Match"] = "*";
  return headers;
}

async function send(method, path, { body, version, signal, key = keptKey() } = {}) {
  const headers = { ...headersFor(key, version), ...(body && { "Content-Type": "application/json" }) };
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) }).catch((error) => {
    throw error.name === "AbortError" ? error : new Problem(0, "The server does not answer. Check that it is running.");
  });
  if (!response.ok) throw refusal(response.status, await response.text());
  return response;
}

/**
 * Options: a JSON `body`, the `version` or ETag that must be current (0 for an id that must be free), a `signal`, and a
 * `key` other than the kept one.
 */
export async function call(method, path, options) {
  const response = await send(method, path, options);
  return response.status === 204 ? null : response.json();
}

export const list = (query, signal) => call("GET", `admin/adapters?${new URLSearchParams(query)}`, { signal });

/** Slashes are escaped too, or the browser would turn a/../b into b, which is another adapter. */
export const adapterPath = (id) => `admin/adapters/${encodeURIComponent(id)}`;

/** The id's record; or `{id, version, versions, unloaded}` if it is kept but not served; or null if it is free. */
export async function lookUp(id, signal) {
  try {
    return await call("GET", adapterPath(id), { signal });
  } catch (error) {
    if (error.code !== "adapter_not_found") throw error;
  }
  const { unloaded } = await list({ prefix: id, limit: 1 }, signal);
  return unloaded?.[0].id === id ? { ...unloaded[0], unloaded: true } : null;
}

/** Save a version's files. A link could not send the key. */
export async function download(id, version) {
  const response = await send("GET", `${adapterPath(id)}@${version}?format=tar`);
  const archive = await response.blob().catch(() => {
    throw new Problem(0, "The export was cut short. Repeat it, and see the server's log if it fails again.");
  });
  const href = URL.createObjectURL(archive);
  Object.assign(document.createElement("a"), { href, download: `${id.replace(/[/:]/g, "_")}@${version}.tar` }).click();
  setTimeout(() => URL.revokeObjectURL(href), SAVING);
}

/** Of the two ways to make a request, only XMLHttpRequest reports an upload's progress. */
export function upload(path, form, { version, signal, onprogress }) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("PUT", path);
    for (const header of Object.entries(headersFor(keptKey(), version))) request.setRequestHeader(...header);
    request.upload.onprogress = onprogress;
    request.onloadend = ({ target: { status, responseText } }) => {
      if (status === 200 || status === 201) resolve(responseText);
      else if (status) reject(refusal(status, responseText));
      else reject(new Problem(0, "The upload was cut off. Check the server, choose the folder again, and repeat it."));
    };
    signal.onabort = () => request.abort();
    request.send(form);
  }).then(JSON.parse);
}

/** The events of a streamed generation. */
export async function* generate(body, signal) {
  const response = await send("POST", "generate", { body: { ...body, stream: true }, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Problem(0, "The connection closed before the reply ended.");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith(DATA))) {
      const data = line.slice(DATA.length);
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Problem(event.error.status, event.error.detail, event.error.code);
      yield event;
    }
  }
}

/** A source of signals, each of which aborts the one before it: a slow answer must not replace a newer one. */
export function latestOnly() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
