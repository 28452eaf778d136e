// The right-hand column: what waits for approval, and what has just happened.

import { h, list, markup } from "./dom.js";
import { clock, count, number } from "./format.js";
import { canSteer, go, read, session } from "./session.js";
import { agentLink, button, command } from "./widgets.js";

/** @param {Approval & {steer: boolean}} approval */
function approvalCard({ call, agent, tool, html, unconfined, steer }) {
  const reason = h("input", { placeholder: "Reason, if you deny", "aria-label": "Reason, if you deny" });
  /** @param {string} verdict */
  const answer = (verdict) => (/** @type {MouseEvent} */ event) => {
    // The second half of a double click may land on the next request, which the user has not read.
    if (event.detail < 2) command("approve", { call, verdict, reason: reason.value });
  };
  const always = { title: `Let ${agent} do this again: the same command, file or arguments` };
  const anyUse = { title: `Let ${agent} use ${tool} in any way for the rest of the session` };
  return h(
    "article",
    "approval",
    h("p", {}, agentLink(agent), " wants to use ", h("b", {}, tool)),
    markup(html),
    unconfined && h("p", "caution", "There is no sandbox on this machine. It runs with all your rights."),
    steer && reason,
    steer &&
      h(
        "div",
        "row",
        button("Allow once", answer("once"), { class: "primary" }),
        button("Always", answer("session"), always),
        button("Any use", answer("agent"), anyUse),
        button("Deny", answer("deny"), { class: "danger" }),
      ),
  );
}

/** @param {{seq: number, ts: number, kind: string, text: string}} event */
function line({ seq, ts, kind, text }) {
  const content = [h("span", "text", text), h("time", {}, clock(ts))];
  return button(content, () => go({ at: seq }), {
    class: "event",
    "data-kind": kind,
    title: "Go to this event",
  });
}

/** @returns {View} */
export function activityPanel() {
  const waiting = h("span", "badge");
  const cards = h("div", "scroll");
  const approvals = h(
    "section",
    { class: "approvals", hidden: true },
    h("h2", "heading", "Approvals", waiting),
    cards,
  );
  const missed = button("", () => go({ at: null }), { class: "missed", hidden: true });
  const feed = h("div", "scroll feed");
  const loading = h("p", "muted pad", "Loading…");
  const element = h("aside", "activity", missed, approvals, h("h2", "heading", "Activity"), loading, feed);

  async function update() {
    const { approvals: pending, approvals_now, steerable } = session.overview;
    const steer = canSteer();
    loading.hidden = !session.loading;
    approvals.hidden = pending.length === 0;
    waiting.textContent = number(pending.length);
    missed.hidden = steer || !steerable || approvals_now === 0;
    missed.textContent = `${count(approvals_now, "approval")} waiting now. Go live`;
    const shown = pending.filter((approval) => approval.html).map((approval) => ({ ...approval, steer }));
    list(cards, shown, approvalCard);
    if (!session.loading) list(feed, (await read("activity")).reverse(), line);
  }
  return { element, update };
}
