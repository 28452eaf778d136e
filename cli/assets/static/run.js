// The run as a whole: totals, cost over time, the audit, export, and how it was set up.

import { download, get } from "./api.js";
import { h, markup, show, svg } from "./dom.js";
import { cost, date, dollars, duration, number, roundStep } from "./format.js";
import { go, read, session } from "./session.js";
import { agentLink, button, card, commandLine, dialog, facts, icon, pill, table, toast } from "./widgets.js";

const PLOT = { height: 190, left: 56, right: 16, top: 14, bottom: 24 };
const AUDIT_UNASKED = 20_000; // events; a longer log is audited again only when the user asks

/**
 * @param {[number, number][]} curve times and totals
 * @param {number} width
 */
function plot(curve, width) {
  const { budget, spent } = session.overview;
  const { time } = session.track;
  if (!curve.length) return h("p", "muted", "Nothing has been charged so far.");
  const near = budget !== null && budget <= 4 * spent; // a distant ceiling would flatten the curve
  const most = Math.max(spent, near ? budget : 0);
  const step = roundStep(most / 4);
  const steps = Math.ceil(most / step);
  const end = Math.max(1, time.active);
  /** @param {number} at */
  const x = (at) => PLOT.left + (at / end) * (width - PLOT.left - PLOT.right);
  /** @param {number} usd */
  const y = (usd) => PLOT.top + (1 - usd / (steps * step)) * (PLOT.height - PLOT.top - PLOT.bottom);
  /** @param {number} usd */
  const across = (usd) => ({ x1: x(0), x2: x(end), y1: y(usd), y2: y(usd) });
  const line = `M${x(0)} ${y(0)}${curve.map(([at, usd]) => `H${x(at)}V${y(usd)}`).join("")}H${x(end)}`;
  const levels = Array.from({ length: steps + 1 }, (_, index) => index * step);
  const tick = roundStep((end * 110) / width);
  const times = Array.from({ length: Math.floor((0.98 * end) / tick) + 1 }, (_, index) => index * tick);
  return svg(
    "svg",
    { class: "plot", height: PLOT.height, role: "img", "aria-label": "Cost over time" },
    levels.map((usd) => [
      svg("line", across(usd)),
      svg("text", { x: PLOT.left - 8, y: y(usd) + 4, "text-anchor": "end" }, dollars(usd)),
    ]),
    times.map((at) => svg("text", { x: x(at), y: PLOT.height - 5, "text-anchor": "middle" }, duration(at))),
    svg("path", { class: "area", d: `${line}V${y(0)}z` }),
    svg("path", { class: "spent", d: line }),
    near && svg("line", { class: "ceiling", ...across(budget) }),
    near && svg("text", { x: x(0) + 6, y: y(budget) - 4 }, "budget"),
  );
}

/**
 * @param {string} heading
 * @param {any[]} rows
 * @param {(row: any) => Child} name
 */
const breakdown = (heading, rows, name) =>
  card(
    `By ${heading.toLowerCase()}`,
    table(
      [heading, "#Calls", "#Tokens", "#Cost"],
      rows.map((row) => [name(row), number(row.calls), number(row.tokens.total), cost(row.cost)]),
    ),
  );

/** @param {any} run */
function totals(run) {
  const { total, by_model, by_phase, by_agent } = run;
  const figures = [
    ["Cost", cost(total.cost)],
    ["Agents", number(session.agents.size)],
    ["Model calls", number(total.calls)],
    ["Tokens", number(total.tokens.total)],
    ["Active time", duration(session.track.time.active)],
  ];
  const cached = total.cache_hit_rate
    ? `${Math.round(100 * total.cache_hit_rate)}% of input came from a cache`
    : "";
  return [
    h(
      "div",
      "figures",
      figures.map(([name, value]) => h("div", "figure", h("span", "muted", name), h("b", {}, value))),
    ),
    card(["Cost over time", h("span", "muted", cached)], plot(run.curve, run.width)),
    total.calls > 0 &&
      h(
        "div",
        "pair",
        h(
          "div",
          "stack",
          breakdown("Model", by_model, (row) => row.model),
          by_phase.length > 1 && breakdown("Phase", by_phase, (row) => row.phase ?? "None"),
        ),
        breakdown("Agent", by_agent, (row) => agentLink(row.agent)),
      ),
  ];
}

/** @param {{title: string, count: number, entries: {seq: number, text: string}[]}} section */
function auditSection({ title, count, entries }) {
  const lines = entries.map(({ seq, text }) => button(text, () => go({ at: seq }), { class: "quote" }));
  return h("details", {}, h("summary", {}, `${title}: ${number(count)}`), h("div", "stack tight pad", lines));
}

/** @param {{name: string, live: boolean, written: number, command: string}} other */
function sessionRow({ name, live, written, command }) {
  const open = () =>
    dialog(name, h("p", "muted", "Each session has an address of its own."), commandLine(command));
  return [button(name, open, { class: "link" }), live && pill("running"), date(written)];
}

/** @returns {View} */
export function runView() {
  const [title, figures, audit, setup] = [
    h("div", "grow"),
    h("div", "contents"),
    h("div"),
    h("div", "contents"),
  ];
  const save = button([icon("download"), "Export"], exportArchive, { title: "The whole session, scrubbed" });
  const element = h("div", "page scroll", h("div", "row", title, save), figures, audit, setup);
  /** @type {any} */
  let verdict = null;

  async function exportArchive() {
    save.disabled = true;
    await download("export", `${session.overview.session}.tar.gz`).catch((error) => toast(error.message));
    save.disabled = false;
  }

  /** @param {boolean} again */
  async function showAudit(again) {
    if (again) verdict = await read("audit");
    const stale = verdict.at !== session.overview.at;
    const sections = verdict.sections.filter((/** @type {{count: number}} */ { count }) => count);
    const check = () => showAudit(true).catch((error) => toast(error.message));
    show(audit, [verdict, stale], () =>
      card(
        [
          "Audit",
          verdict.ok ? pill("done", "passed") : pill("failed"),
          h("span", "muted grow", `up to event ${number(verdict.at)}`),
          stale && button("Check at this event", check),
        ],
        verdict.damage,
        verdict.ok &&
          h("p", "muted", "The hash chain is whole, and every send, grant, tool use and charge was allowed."),
        sections.map(auditSection),
      ),
    );
  }

  async function update() {
    const [run, { versions, config }, others] = await Promise.all([
      read("run"),
      get("manifest"),
      get("sessions"),
    ]);
    const { at, session: name } = session.overview;
    show(title, run.began, () => [h("h2", "large", name), h("span", "muted", `Began ${date(run.began)}`)]);
    const width = element.querySelector(".row")?.clientWidth ?? 600;
    show(figures, { ...run, at, width: width - 34 }, totals);
    const pairs = Object.entries(versions).map(
      ([key, value]) => /** @type {[string, Child]} */ ([key, `${value}`]),
    );
    show(setup, [run.result, versions, config, others], () => [
      run.result && card("The root's answer", markup(run.result)),
      h(
        "div",
        "pair",
        card(
          "Config",
          config ? markup(config) : h("p", "muted", "This session was started from Python, without one."),
        ),
        card("Versions", pairs.length ? facts(pairs) : h("p", "muted", "The manifest names none.")),
      ),
      card(
        ["Other sessions in this store", h("span", "muted", number(others.total))],
        others.total > 0 && table(["Name", "", "#Last written"], others.shown.map(sessionRow)),
      ),
    ]);
    await showAudit(!verdict || (verdict.at !== at && at < AUDIT_UNASKED));
  }
  return { element, update };
}
