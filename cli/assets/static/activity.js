// The right-hand column: what waits for the user, and what has just happened.

import { fill, h, list, markup } from "./dom.js";
import { folderName, NO_CHOICE } from "./filing.js";
import { clock, count, number } from "./format.js";
import { canSteer, go, read, session } from "./session.js";
import { agentLink, button, command } from "./widgets.js";

/**
 * @param {string} call
 * @param {string} source
 */
function mergePreview(call, source) {
  const element = h("div", "stack tight", h("p", "muted", "Loading its changes…"));
  const browse = () => go({ ...NO_CHOICE, copy: source, list: "changed" }, "files");
  read("merge", { call })
    .catch((error) => ({ why: error.message }))
    .then(({ html, cut, conflicts, why }) =>
      fill(
        element,
        conflicts && [
          h("p", "caution", "It would write nothing, because of these conflicts."),
          markup(conflicts),
        ],
        html ? markup(html) : !conflicts && h("p", "muted", why ?? "It would change no file."),
        cut && h("p", "caution", cut),
        button(`Open ${folderName(source)}`, browse, { class: "link" }),
      ),
    );
  return element;
}

/** What is sent to an agent answers its oldest question, so only that one is shown.
 * @param {Overview["questions"][number] & {steer: boolean}} question */
function questionCard({ agent, text, steer }) {
  const answer = h("input", { placeholder: "Your answer", "aria-label": "Your answer", required: true });
  const send = h("button", "primary", "Answer");
  const form = h("form", "approval", h("p", {}, agentLink(agent), " asks you"), h("p", "asked", text));
  form.onsubmit = async (event) => {
    event.preventDefault();
    send.disabled = true; // a second press would answer the next question
    send.disabled = await command("send", { to: agent, body: answer.value });
  };
  if (steer) form.append(answer, h("div", "row", send));
  return form;
}

/** @param {Approval & {steer: boolean}} approval */
function approvalCard({ call, agent, tool, html, unconfined, merge, steer }) {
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
    merge && mergePreview(call, merge.source),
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
    h("h2", "heading", "Waiting for you", waiting),
    cards,
  );
  const missed = button("", () => go({ at: null }), { class: "missed", hidden: true });
  const feed = h("div", "scroll feed");
  const loading = h("p", "muted pad", "Loading…");
  const element = h("aside", "activity", missed, approvals, h("h2", "heading", "Activity"), loading, feed);

  async function update() {
    const { approvals: pending, approvals_now, questions, steerable } = session.overview;
    const steer = canSteer();
    loading.hidden = !session.loading;
    approvals.hidden = pending.length + questions.length === 0;
    waiting.textContent = number(pending.length + questions.length);
    missed.hidden = steer || !steerable || approvals_now === 0;
    missed.textContent = `${count(approvals_now, "approval")} waiting now. Go live`;
    const shown = [...questions.slice(0, 1), ...pending.filter((approval) => approval.html)];
    list(
      cards,
      shown.map((item) => ({ ...item, steer })),
      (item) => ("call" in item ? approvalCard(item) : questionCard(item)),
    );
    if (!session.loading) list(feed, (await read("activity")).reverse(), line);
  }
  return { element, update };
}
