// Numbers and times, as people read them.

export const count = (number, maximumFractionDigits = 0) => number.toLocaleString("en", { maximumFractionDigits });

export const rate = (number) => count(number, number < 100 ? 1 : 0);

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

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
