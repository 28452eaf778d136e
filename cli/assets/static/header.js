// The top bar: the session, the views, and spend against the budget.

import { h, show } from "./dom.js";
import { cost, dollars } from "./format.js";
import { showKeys } from "./keys.js";
import { canSteer, go, link, route, session } from "./session.js";
import { button, command, dialog, icon, iconButton, pill } from "./widgets.js";

export function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  localStorage.setItem("theme", dataset.theme);
}

/**
 * @param {string} address
 * @param {number} spent
 * @param {number | null} budget
 */
export function topUp(address, spent, budget) {
  const value = Math.max(0.01, 2 * Math.max(budget ?? 0.5, spent)).toFixed(2);
  const input = h("input", { type: "number", min: 0, step: "any", required: true, value, autofocus: true });
  /** @param {number | null} usd */
  const set = async (usd) => {
    if (await command("budget", { address, usd })) box.close();
  };
  /** @param {Event} event */
  const onsubmit = (event) => {
    event.preventDefault();
    set(input.valueAsNumber);
  };
  const box = dialog(
    address === "root" ? "Budget" : `Budget of ${address}`,
    h("p", "muted", `${dollars(spent)} is spent. Agents that paused for money go on once there is room.`),
    h(
      "form",
      { class: "stack", onsubmit },
      h("label", "stack tight", "New ceiling, in US dollars", input),
      h(
        "div",
        "row end",
        budget !== null && button("Remove the ceiling", () => set(null)),
        h("button", "primary", "Set budget"),
      ),
    ),
  );
  input.select();
}

/** @param {Pick<Overview, "cost" | "spent" | "held" | "budget"> & {steer: boolean}} money */
function meter({ cost: text, spent, held, budget, steer }) {
  /** @param {number} usd */
  const share = (usd) => ({ width: `${budget ? Math.min(100, (100 * usd) / budget) : 0}%` });
  const limit = budget === null ? " · no ceiling" : ` of ${dollars(budget)}`;
  return [
    h(
      "div",
      { class: "spend", title: held ? `${dollars(held)} more is held for calls in flight` : null },
      h("div", {}, h("b", {}, cost(text)), h("span", "muted", limit)),
      budget !== null &&
        h(
          "div",
          `meter ${spent >= 0.9 * budget ? "low" : ""}`,
          h("i", { style: share(spent) }),
          h("i", { class: "held", style: share(held) }),
        ),
    ),
    steer && button(budget === null ? "Set budget" : "Top up", () => topUp("root", spent, budget)),
  ];
}

/**
 * @param {string[]} views
 * @returns {View}
 */
export function header(views) {
  const theme = localStorage.getItem("theme");
  if (theme) document.documentElement.dataset.theme = theme;
  const title = h("div", "title row");
  const money = h("div", "row");
  const tabs = views.map((name, index) => {
    const label = name[0].toUpperCase() + name.slice(1);
    const picture = icon(/** @type {import("./widgets.js").Icon} */ (name));
    const tab = h(
      "a",
      { title: `${label} (${index + 1})`, "aria-label": label },
      picture,
      h("span", {}, label),
    );
    tab.onclick = (event) => {
      if (event.metaKey || event.ctrlKey) return;
      event.preventDefault(); // its href may be one redraw behind the scrubber
      go({}, name);
    };
    return tab;
  });
  const element = h(
    "header",
    "top",
    h("img", { src: new URL("icon.svg", import.meta.url).href, alt: "conjure", width: 26, height: 26 }),
    title,
    h("nav", { "aria-label": "Views" }, tabs),
    h(
      "div",
      "row end tools",
      money,
      iconButton("theme", "Light or dark (t)", switchTheme),
      iconButton("keys", "Keyboard shortcuts (?)", showKeys),
    ),
  );

  async function update() {
    const { session: name, status, steerable, spent, held, budget, approvals_now } = session.overview;
    document.title = `${approvals_now ? `(${approvals_now}) ` : ""}${name} · conjure`;
    show(title, [name, status], () => [
      h("h1", { title: name }, name),
      pill(status),
      !steerable && pill("readonly", "read-only"),
    ]);
    show(money, { cost: session.overview.cost, spent, held, budget, steer: canSteer() }, meter);
    tabs.forEach((tab, index) => {
      tab.href = link({}, views[index]);
      tab.ariaCurrent = views[index] === route().view ? "page" : null;
    });
  }
  return { element, update };
}
