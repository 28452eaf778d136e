// The parts that both kinds of Files view are made of.

import { h, markup } from "./dom.js";
import { go, nameOf } from "./session.js";
import { button, empty, icon } from "./widgets.js";

/**
 * @param {string} path
 * @param {string} [top] a name for the folder that the path counts from
 */
export function trail(path, top) {
  const parts = path ? path.split("/") : [];
  /** @param {string} name @param {number} depth */
  const link = (name, depth) =>
    button(name, () => go({ dir: parts.slice(0, depth).join("/"), page: null }), { class: "link" });
  return [
    top && link(top, 0),
    parts.map((name, index) => [(top || index > 0) && "/", link(name, index + 1)]),
  ];
}

/**
 * @param {{name: string, folder?: boolean, chosen: boolean, left_out?: string | null}} file
 * @param {() => void} open
 * @param {Child} mark
 * @param {Child} [detail]
 */
export function fileRow({ name, folder, chosen, left_out }, open, mark, detail) {
  const words = h("span", "grow", h("span", {}, name), detail && h("small", {}, detail));
  return button([icon(left_out ? "minus" : folder ? "files" : "file"), words, mark], open, {
    class: left_out ? "muted" : null,
    title: name,
    "aria-current": chosen && "true",
  });
}

/**
 * @param {{kind: string, why: string, html: string, path: string}} file
 * @param {() => string} image its address
 */
export function content(file, image) {
  if (file.kind === "none") return empty("No preview", file.why);
  return file.kind === "image" ? h("img", { src: image(), alt: file.path }) : markup(file.html);
}

export const NO_CHOICE = { list: null, dir: null, file: null, step: null, page: null, show: null };

/** @param {string} copy */
export const folderName = (copy) => (copy === "@user" ? "Workspace" : `${nameOf(copy)}'s copy`);
