// Building the page. Strings become text nodes, never markup.

const TYPING = 150; // ms between keys

export const $ = (selector, root = document) => root.querySelector(selector);

/** A property with a dash, such as aria-label, is set as an attribute. Children that are false or null are left out. */
export function el(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.includes("-")) element.setAttribute(name, value);
    else element[name] = value;
  }
  element.append(...children.filter((child) => child !== false && child !== null));
  return element;
}

/** A polled value that has not changed keeps its selection, and is not read out again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Replace the children if they differ, and return the keyboard to the control with the same data-focus. */
export function redraw(parent, children) {
  const old = parent.children;
  if (old.length === children.length && children.every((child, n) => child.isEqualNode(old[n]))) return;
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.focus;
  parent.replaceChildren(...children);
  if (focused) $(`[data-focus="${CSS.escape(focused)}"]`, parent)?.focus();
}

export function afterTyping(input, act) {
  let timer;
  input.oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(act, TYPING);
  };
}

export const cell = (className, ...children) => el("td", { className }, ...children);

export const tag = (text, tone = "") => el("span", { className: `tag ${tone}` }, text);

export const residency = (tier) => el("span", { className: `dot ${tier ?? ""}` }, tier ?? "store");
