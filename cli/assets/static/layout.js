// Where the graph's boxes go: a tree from left to right, with crowds of childless agents packed as tiles.

export const CARD = { width: 176, height: 46 };
export const TILE = 16;
export const CROWD_HEAD = 30;
const COLUMN = 264;
const GAP = 14;
const CROWD_FROM = 13;
const CARDS_AT_FIRST = 40;

/**
 * @typedef {{x: number, y: number, width: number, height: number}} Rect
 * @typedef {Rect & {id: string, hidden: number, members?: string[], columns?: number}} Box
 */

/** @param {Map<string, AgentRow>} agents */
export function childrenOf(agents) {
  /** @type {Map<string, string[]>} */
  const children = new Map([["@user", []]]);
  for (const { address, parent } of agents.values()) {
    children.set(address, []);
    children.get(parent)?.push(address);
  }
  return children;
}

/**
 * @param {Map<string, string[]>} children
 * @param {string} address
 */
function split(children, address) {
  const all = children.get(address) ?? [];
  const leaves = all.filter((child) => !children.get(child)?.length);
  if (leaves.length < CROWD_FROM) return { cards: all, crowd: [] };
  return { cards: all.filter((child) => children.get(child)?.length), crowd: leaves };
}

/** The agents to open, level by level, while the picture stays readable.
 * @param {Map<string, string[]>} children */
export function openAtFirst(children) {
  const open = new Set(["@user"]);
  let shown = 0;
  for (let level = children.get("@user") ?? []; level.length; ) {
    const parts = level.map((address) => split(children, address));
    shown += parts.reduce((sum, { cards, crowd }) => sum + cards.length + (crowd.length ? 1 : 0), 0);
    if (shown > CARDS_AT_FIRST && open.size > 1) break;
    for (const address of level) open.add(address);
    level = parts.flatMap(({ cards }) => cards);
  }
  return open;
}

/**
 * @param {Map<string, string[]>} children
 * @param {(address: string) => boolean} isOpen
 * @returns {{boxes: Box[], home: Map<string, Box>}} `home` gives the box that stands for each agent
 */
export function arrange(children, isOpen) {
  /** @type {Box[]} */
  const boxes = [];
  /** @type {Map<string, Box>} */
  const home = new Map();
  let bottom = 0;

  /**
   * @param {string} address
   * @param {Box} box
   */
  function hideBelow(address, box) {
    for (const child of children.get(address) ?? []) {
      home.set(child, box);
      box.hidden += 1;
      hideBelow(child, box);
    }
  }

  /**
   * @param {string} parent
   * @param {string[]} members
   * @param {number} x
   */
  function pack(parent, members, x) {
    const columns = Math.max(10, Math.ceil(Math.sqrt(members.length * 4)));
    const height = CROWD_HEAD + Math.ceil(members.length / columns) * TILE + 8;
    const box = {
      id: `${parent}/*`,
      x,
      y: bottom,
      width: columns * TILE + 18,
      height,
      hidden: 0,
      members,
      columns,
    };
    for (const member of members) home.set(member, box);
    boxes.push(box);
    bottom += height + GAP;
    return box;
  }

  /**
   * @param {string} id
   * @param {number} x
   * @returns {Box}
   */
  function place(id, x) {
    const box = { id, x, y: bottom, ...CARD, hidden: 0, ...(id === "@user" && { width: 64 }) };
    const right = x + COLUMN - CARD.width + box.width;
    boxes.push(box);
    home.set(id, box);
    if (!isOpen(id)) hideBelow(id, box);
    const { cards, crowd } = split(children, isOpen(id) ? id : "");
    const below = cards.map((child) => place(child, right));
    if (crowd.length) below.push(pack(id, crowd, right));
    const middles = below.map(({ y, height }) => y + height / 2);
    if (below.length) box.y = (middles[0] + middles[middles.length - 1] - box.height) / 2;
    else bottom += box.height + GAP;
    return box;
  }

  place("@user", 0);
  return { boxes, home };
}

/**
 * A curve between two boxes. `shift` keeps edges of different kinds and directions apart.
 * @param {Rect} from
 * @param {Rect} to
 * @param {number} shift
 */
export function curve(from, to, shift) {
  const [y1, y2] = [from, to].map(({ y, height }) => y + height / 2);
  if (from.x === to.x) {
    const [x1, x2] = [from, to].map(({ x, width }) => x + width);
    const side = y2 > y1 ? shift : -shift;
    const bulge = Math.max(x1, x2) + 30 + Math.min(50, Math.abs(y2 - y1) / 6) + side;
    return `M${x1} ${y1 - side}C${bulge} ${y1 - side} ${bulge} ${y2 + side} ${x2 + 2} ${y2 + side}`;
  }
  const onward = to.x > from.x;
  const [x1, x2] = onward ? [from.x + from.width, to.x - 2] : [from.x, to.x + to.width + 2];
  const side = onward ? -shift : shift;
  const middle = (x1 + x2) / 2;
  return `M${x1} ${y1 + side}C${middle} ${y1 + side} ${middle} ${y2 + side} ${x2} ${y2 + side}`;
}
