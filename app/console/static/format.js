// Numbers and times, as people read them.

export const count = (number, maximumFractionDigits = 0) => number.toLocaleString("en", { maximumFractionDigits });

export const rate = (number) => count(number, number < 100 ? 1 : 0);

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

export const percent = (part, whole) => `${count((100 * part) / whole, part / whole < 0.01 ? 3 : 1)}%`;

/** A tag's target is a version, or the weight of each of several. */
export const isSplit = (target) => typeof target === "object";

export function spellTarget(target) {
  if (!isSplit(target)) return `v${target}`;
  const all = sum(Object.values(target));
  return Object.entries(target).map(([version, weight]) => `v${version} (${percent(weight, all)})`).join(", ");
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${rate(size / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const relative = new Intl.RelativeTimeFormat("en", { style: "short" });

export function ago(time) {
  const seconds = (Date.now() - Date.parse(time)) / 1000;
  for (const [unit, length] of [["day", 86400], ["hour", 3600], ["minute", 60]]) {
    if (seconds >= length) return relative.format(-Math.floor(seconds / length), unit);
  }
  return "just now";
}
