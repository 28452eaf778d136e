// The session's workspaces. Files are not in the log, so they do not follow the scrubber.

import { address, get } from "./api.js";
import { h, list, markup, show } from "./dom.js";
import { bytes, date, number } from "./format.js";
import { go, param, position, refresh } from "./session.js";
import { button, empty, icon } from "./widgets.js";

/** @typedef {{path: string, name: string, folder: boolean, size: number}} File */

/** @param {any} file */
function preview(file) {
  if (!file)
    return empty("No file selected", "Text and images are previewed here. HTML and SVG are shown as source.");
  if (file.kind === "none") return empty("No preview", file.why);
  const source = () => address("image", { path: file.path, v: file.modified });
  return [
    h(
      "header",
      "row",
      h("h2", "grow", file.path),
      h("span", "muted", `${bytes(file.size)} · ${date(file.modified)}`),
    ),
    h(
      "div",
      "scroll",
      file.kind === "image" ? h("img", { src: source(), alt: file.path }) : markup(file.html),
    ),
  ];
}

/** @returns {View} */
export function filesView() {
  const note = h("span", "grow");
  const crumbs = h("div", "crumbs");
  const entries = h("div");
  const rest = h("p", "muted pad");
  const shown = h("section", "preview");
  const browser = h("section", "browser", crumbs, h("div", "scroll", entries, rest));
  const toolbar = h("div", "toolbar", note, button("Refresh", refresh));
  const element = h("div", "files", toolbar, browser, shown);

  /** @param {File & {chosen: boolean}} file */
  function entry({ path, name, folder, size, chosen }) {
    const content = [
      icon(folder ? "files" : "file"),
      h("span", "grow", name),
      !folder && h("small", {}, bytes(size)),
    ];
    return button(content, () => go(folder ? { dir: path } : { file: path }), {
      "aria-current": chosen && "true",
    });
  }

  async function update() {
    const scrubbed = position() !== null;
    note.className = `grow ${scrubbed ? "caution" : "muted"}`;
    note.textContent = `Files show their latest content${scrubbed ? ", not what they held at this event" : ""}.`;
    /** @type {{path: string, entries: File[], more: number, why: string | null}} */
    const listing = await get("files", { path: param("dir") });
    const chosen = param("file") ?? listing.entries.find((file) => !file.folder)?.path;
    const parts = listing.path ? listing.path.split("/") : [];
    show(crumbs, parts, () =>
      parts.map((name, index) => [
        index > 0 && "/",
        button(name, () => go({ dir: parts.slice(0, index + 1).join("/") }), { class: "link" }),
      ]),
    );
    const files = listing.entries.map((file) => ({ ...file, chosen: file.path === chosen }));
    list(entries, files, entry);
    rest.textContent = listing.why ?? (listing.more ? `and ${number(listing.more)} more` : "");
    show(shown, chosen ? await get("file", { path: chosen }) : null, preview);
  }
  return { element, update, quick: true };
}
