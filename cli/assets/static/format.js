// Numbers and times for people.

// Making a formatter costs far more than using one.
const NUMBER = new Intl.NumberFormat("en-US");
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });

/** @param {number} value */
export const number = (value) => NUMBER.format(value);

/**
 * @param {number} value
 * @param {string} noun
 */
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

/** @param {number} usd */
export function dollars(usd) {
  const size = Math.abs(usd);
  const cents = Math.abs(size * 100 - Math.round(size * 100)) < 1e-9;
  const digits = size >= 1 || cents ? 2 : size >= 0.0001 ? 4 : 6;
  return `${usd < 0 ? "−" : ""}$${size.toFixed(digits)}`;
}

/** The server's words for a cost, which mark estimates and unknown prices, with fewer digits.
 * @param {string} text */
export const cost = (text) => text.replace(/\$([\d.]+)/, (_, amount) => dollars(Number(amount)));

/** @param {number} micros */
export function duration(micros) {
  const seconds = micros / 1e6;
  if (seconds === 0) return "0 s";
  if (seconds < 1) return `${Number((micros / 1000).toPrecision(3))} ms`;
  if (seconds < 60) return `${Number(seconds.toPrecision(3))} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** @param {number} micros since the epoch */
export const clock = (micros) => CLOCK.format(micros / 1000);

/** @param {number} micros since the epoch */
export const date = (micros) =>
  new Date(micros / 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** @param {number} size */
export function bytes(size) {
  if (size < 1000) return `${size} B`;
  return size < 1e6 ? `${(size / 1e3).toFixed(1)} kB` : `${(size / 1e6).toFixed(1)} MB`;
}

/**
 * @param {string} text
 * @param {number} most
 */
export function shorten(text, most) {
  const letters = [...text];
  return letters.length > most ? `${letters.slice(0, most - 1).join("")}…` : text;
}

/** A round distance between the marks of an axis, no less than `least`.
 * @param {number} least */
export function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * ([1, 2, 5].find((factor) => factor * power >= least) ?? 10);
}

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
export const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
