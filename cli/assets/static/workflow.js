// A workflow script's phases, findings and log.

import { h, show } from "./dom.js";
import { count, number } from "./format.js";
import { read } from "./session.js";
import { agentLink, card, dot, empty, pill, priced, table } from "./widgets.js";

const STATES = ["done", "reused", "running", "queued", "failed", "stopped"];

/** @param {any} counts */
function phase(counts) {
  const present = STATES.filter((state) => counts[state]);
  return h(
    "div",
    "phase",
    h(
      "div",
      "row",
      h("b", "grow", counts.title ?? "Outside any phase"),
      h("span", "muted", priced(counts.cost_usd)),
    ),
    h(
      "div",
      "progress",
      present.map((state) => h("i", { "data-status": state, style: { flexGrow: counts[state] } })),
    ),
    h(
      "div",
      "row wrap muted",
      present.map((state) => h("span", "legend", dot(state), `${number(counts[state])} ${state}`)),
      !present.length && "No agent was called.",
    ),
  );
}

/** @param {Record<string, unknown>} fields */
function finding({ title, phase, ...details }) {
  /** @param {unknown} value */
  const text = (value) => (typeof value === "string" ? value : JSON.stringify(value));
  return h(
    "article",
    "finding",
    h("div", "row", h("b", "grow", text(title ?? "Finding")), phase != null && pill("idle", text(phase))),
    Object.entries(details).map(([name, value]) =>
      h("span", "field", h("span", "muted", `${name} `), text(value)),
    ),
  );
}

/**
 * @param {string} title
 * @param {{shown: unknown[], total: number}} part
 */
const heading = (title, { shown, total }) => [
  title,
  h("span", "muted", shown.length < total ? `the last ${shown.length} of ${number(total)}` : number(total)),
];

/** @param {any} run */
function execution(run) {
  const { findings, failures, log } = run;
  const again = run.execution > 1 ? ` · execution ${run.execution}` : "";
  /** @param {any} call */
  const failure = (call) => [call.agent ? agentLink(call.agent) : call.label, call.phase, call.error];
  return [
    h(
      "div",
      "row",
      h("h2", "large", run.name),
      pill(run.status === "open" ? "running" : run.status),
      h("span", "muted", `${count(run.counts.calls, "call")} · ${priced(run.counts.cost_usd)}${again}`),
    ),
    run.error && h("pre", "plain failed", run.error),
    card("Phases", h("div", "phases", run.phases.map(phase))),
    card(
      heading("Findings", findings),
      findings.total ? findings.shown.map(finding) : h("p", "muted", "None so far."),
    ),
    failures.total > 0 &&
      card(
        heading("Failed calls", failures),
        table(["Agent", "Phase", "Cause"], failures.shown.map(failure)),
      ),
    log.total > 0 && card(heading("Log", log), h("pre", "plain", log.shown.join("\n"))),
  ];
}

/** @returns {View} */
export function workflowView() {
  const element = h("div", "page scroll");
  const none = () =>
    empty(
      "No workflow so far",
      "Phases and findings show here for ",
      h("code", {}, "conjure workflow run"),
      ".",
    );
  async function update() {
    /** @type {any[]} */
    const runs = await read("workflow");
    show(element, runs, () => (runs.length ? runs.map(execution) : none()));
  }
  return { element, update };
}
