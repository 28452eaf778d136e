// An organisation: its chart, votes, artifacts, memory, routing and certificates, and the trail.

import { h, show } from "./dom.js";
import { count, dollars, number, shorten } from "./format.js";
import { go, read, session } from "./session.js";
import { trailCard } from "./trail.js";
import { button, card, dot, facts, pill, priced, table } from "./widgets.js";

/** @typedef {{role: string, address: string, reports_to: string | null, persona: string, model: string | null,
 *   cost_usd: number | null}} Role */

/**
 * @param {Role[]} roles
 * @param {string | null} manager
 * @returns {Child}
 */
function chart(roles, manager) {
  const reports = roles.filter((role) => (role.reports_to ?? null) === manager);
  /** @param {Role} role */
  const box = ({ role, address, persona, model, cost_usd }) => {
    const detail = [cost_usd !== null && priced(cost_usd), model?.split("/").pop()].filter(Boolean);
    const name = h("span", "row", dot(session.agents.get(address)?.status ?? "idle"), h("b", {}, role));
    const open = () => address && go({ agents: address }, "chat");
    const self = button([name, h("small", {}, detail.join(" · "))], open, { class: "role", title: persona });
    return h("li", {}, self, chart(roles, role));
  };
  return reports.length > 0 && h("ul", {}, reports.map(box));
}

/**
 * Drawn in tiers, each role with no reports takes a column, and a page has room for four.
 * @param {Role[]} roles
 */
const fitsAcross = (roles) =>
  roles.filter(({ role }) => !roles.some((other) => other.reports_to === role)).length <= 4;

/** @param {any} ballot */
function round({ round, proposal, approved, votes }) {
  /** @param {{role: string, approve: boolean | null, reason: string}} vote */
  const row = ({ role, approve, reason }) => [
    h("b", {}, role),
    approve === null
      ? pill("idle", "no vote")
      : approve
        ? pill("done", "approves")
        : pill("failed", "objects"),
    reason,
  ];
  const text = typeof proposal === "string" ? proposal : JSON.stringify(proposal);
  return h(
    "div",
    "step stack tight",
    h("div", "row", h("b", {}, `Round ${round}`), approved && pill("done", "carried")),
    h("p", "muted", shorten(text, 300)),
    table(["Role", "Vote", "Reason"], votes.map(row)),
  );
}

/** @param {{role: string, recalled: string[], remembered: string[]}} notes */
function memory({ role, recalled, remembered }) {
  /**
   * @param {string} label
   * @param {string[]} texts
   */
  const lines = (label, texts) => texts.map((text) => h("p", {}, h("span", "muted", `${label} `), text));
  const all = [...lines("Recalled", recalled), ...lines("Noted", remembered)];
  return h("div", "step", h("b", {}, role), all.length ? all : h("p", "muted", "No notes yet."));
}

/** @param {any} routed */
function routing({ decisions, count: total, spent_usd, overhead_usd, baseline_usd, saved_usd }) {
  /** @param {number | null} usd */
  const known = (usd) => (usd === null ? "Unknown" : dollars(usd));
  /** @param {any} decision */
  const row = ({ seq, role, agent, tier, model, reason }) => [
    button(role ?? agent, () => go({ at: seq }), { class: "link", title: "Go to this event" }),
    tier,
    model,
    reason,
  ];
  return card(
    ["Routing", h("span", "muted", count(total, "decision"))],
    facts([
      [
        "Spent",
        `${priced(spent_usd)}, of which ${priced(overhead_usd)} on classifying, checking and failed attempts`,
      ],
      ["On the strong model alone", known(baseline_usd)],
      ["Net saving", known(saved_usd)],
    ]),
    h("div", "short", table(["Role", "Tier", "Model", "Reason"], decisions.map(row).reverse())),
  );
}

/** @param {any} certificate */
const certificate = ({ role, model, samples, passed, lower_bound, expires, revoked }) => [
  h("b", {}, role),
  model,
  revoked ? pill("failed", "revoked") : `until ${expires.slice(0, 10)}`,
  `${number(passed)} of ${number(samples)}`,
  `${Math.floor(100 * lower_bound)}%`,
];

/** @param {any} org */
function organisation(org) {
  /** @param {{name: string, role: string, path: string}} made */
  const artifact = ({ name, role, path }) => {
    const file = path.replace(/^workspaces\//, "");
    const open = () => go({ copy: "today", file, dir: file.slice(0, file.lastIndexOf("/")) }, "files");
    return [button(name, open, { class: "link" }), role];
  };
  const extras = [
    org.artifacts.length > 0 && card("Artifacts", table(["File", "By"], org.artifacts.map(artifact))),
    org.memory.length > 0 && card("Memory", org.memory.map(memory)),
  ].filter(Boolean);
  const columns = ["Role", "Model", "Valid", "#Passed", "#Lower bound"];
  return [
    h("div", "row", h("h2", "large", org.name), pill(org.status), h("span", "muted", org.deliberation)),
    ...[...(org.earlier_goals ?? []), org.goal].map((goal) => goal && h("p", "goal", shorten(goal, 600))),
    org.reason && h("p", "caution", org.reason),
    card("Chart", h("div", fitsAcross(org.roles) ? "chart tiers" : "chart outline", chart(org.roles, null))),
    org.votes.length > 0 && card("Votes", org.votes.map(round)),
    extras.length > 0 && h("div", "pair", extras),
    org.routing.count > 0 && routing(org.routing),
    org.certificates.length > 0 && card("Certificates", table(columns, org.certificates.map(certificate))),
  ];
}

/** @returns {View} */
export function orgView() {
  const about = h("div", "contents");
  const trail = trailCard();
  const none = () =>
    h("p", "muted", "There is no org in this session so far, but its agents leave a trail too.");
  async function update() {
    const [org] = await Promise.all([read("org"), trail.update()]);
    const statuses = org?.roles.map((/** @type {Role} */ { address }) => session.agents.get(address)?.status);
    show(about, [org, statuses], () => (org ? organisation(org) : none()));
  }
  return { element: h("div", "page scroll", about, trail.element), update };
}
