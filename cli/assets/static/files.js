// The Files view: the record if there is one, and otherwise today's files.

import { h, list, show } from "./dom.js";
import { folderName, NO_CHOICE } from "./filing.js";
import { number } from "./format.js";
import { go, param, position, refresh, session } from "./session.js";
import { showToday } from "./today.js";
import { chosenList, LISTS, showVersions } from "./versions.js";
import { button, empty } from "./widgets.js";

const TODAY = "today";

/** @returns {View} */
export function filesView() {
  const folders = h("select", { "aria-label": "Folder" });
  folders.onchange = () => go({ ...NO_CHOICE, copy: folders.value });
  const [tools, note] = [h("div", "contents"), h("span", "note")];
  const parts = {
    crumbs: h("div", "crumbs"),
    entries: h("div"),
    rest: h("div", "muted pad"),
    shown: h("section", "preview"),
  };
  const scroller = h("div", "scroll", parts.entries);
  const browser = h("section", "browser", parts.crumbs, scroller, parts.rest);
  const element = h("div", "files", h("div", "toolbar", folders, tools, note), browser, parts.shown);
  let copies = ["@user"];
  let place = "";

  /** @param {string} words @param {boolean} warns */
  function tell(words, warns) {
    note.className = `note ${warns ? "caution" : "muted"}`;
    note.textContent = words;
  }

  async function today() {
    const { exported, has_versions, versions_lack } = session.overview;
    const scrubbed = position() !== null;
    const what = exported ? "These are the files as they were exported" : "These are today's files";
    const lack = versions_lack
      ? `Their history was left out (${versions_lack}).`
      : "No history was recorded.";
    tell(`${what}${scrubbed ? ", not those of this event" : ""}. ${has_versions ? "" : lack}`, scrubbed);
    show(tools, TODAY, () => !exported && button("Refresh", refresh));
    await showToday(parts);
  }

  /** @param {string} copy */
  async function recorded(copy) {
    const listing = await showVersions(parts, copy);
    const { at, versions_lack } = session.overview;
    const [kind, { changed, recorded_from, exists }] = [chosenList(), listing];
    copies = listing.copies;
    show(tools, [kind, changed], () =>
      Object.entries(LISTS).map(([name, [label]]) =>
        button([label, name === "changed" && ` ${number(changed)}`], () => go({ ...NO_CHOICE, list: name }), {
          class: "chip",
          "aria-pressed": String(name === kind),
        }),
      ),
    );
    const when = exists && recorded_from > at ? `first recorded, at event ${number(recorded_from)}` : null;
    const lack = versions_lack ? ` In this export ${versions_lack}.` : "";
    tell(`As ${when ?? `of event ${number(at)}`}.${lack}`, false);
    return listing.copy;
  }

  async function update() {
    const { has_versions, exported } = session.overview;
    let copy = has_versions ? (param("copy") ?? "@user") : TODAY;
    try {
      if (copy === TODAY) await today();
      else if (session.loading) show(parts.shown, "loading", () => empty("Loading…"));
      else copy = await recorded(copy);
    } finally {
      // Also after a failure, so that another folder can be chosen.
      const options = copies.map((one) => {
        const ended = session.agents.get(one)?.ended;
        return [one, `${folderName(one)}${ended ? " (ended)" : ""}`];
      });
      options.push([TODAY, exported ? "As exported" : "Today's files"]);
      list(folders, options, ([value, name]) => h("option", { value }, name));
      folders.hidden = !has_versions;
      folders.value = copy;
    }
    const now = [copy, chosenList(), param("dir"), param("page")].join();
    if (now !== place) scroller.scrollTop = 0;
    place = now;
  }
  return { element, update, quick: true };
}
