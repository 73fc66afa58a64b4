// Stepping through a reply's rounds, each drawn as the tree that was verified.

import { byId, count, element, shape } from "./dom.js";

const [ROW, HEIGHT, GAP, LETTER, PADDING] = [38, 26, 26, 7.9, 18];
const [slider, panel] = [byId("round"), byId("tree")];

export function showRounds(rounds, names, index) {
  slider.max = Math.max(rounds.length - 1, 0);
  slider.disabled = !rounds.length;
  const show = (at) => {
    slider.value = at;
    byId("previous").disabled = at <= 0;
    byId("next").disabled = at >= rounds.length - 1;
    for (const span of document.querySelectorAll(".current")) span.classList.remove("current");
    const round = rounds[at];
    for (const span of round?.spans ?? []) span.classList.add("current");
    byId("round-name").textContent = round
      ? `${at + 1} of ${rounds.length} · ${round.accepted} of ${count(round.tokens.length, "draft")} accepted`
      : "";
    const room = panel.clientWidth - 2 * parseFloat(getComputedStyle(panel).paddingLeft);
    panel.replaceChildren(round ? draw(round, names, room) : element("p", "empty", "No rounds."));
    panel.scrollTo(0, 0);
  };
  slider.oninput = window.onresize = () => show(slider.valueAsNumber);
  byId("previous").onclick = () => show(slider.valueAsNumber - 1);
  byId("next").onclick = () => show(slider.valueAsNumber + 1);
  show(index);
}

// The anchor, the accepted drafts and the token that the target chose itself. Each keeps as
// its children only those that were rejected.
function acceptedPath({ anchor, tokens, parents, kept }) {
  const nodes = [anchor, ...tokens].map((token) => ({ token, kind: "rejected", children: [] }));
  parents.forEach((parent, at) => nodes[parent]?.children.push(nodes[at]));
  const path = [{ ...nodes[0], kind: "anchor" }];
  for (const token of kept.slice(0, -1)) {
    const { children } = path.at(-1);
    const [node] = children.splice(children.findIndex((child) => child.token === token), 1);
    path.push({ ...node, kind: "drafted" });
  }
  return [...path, { token: kept.at(-1), kind: "own", children: [] }];
}

// The accepted path runs along the top, and wraps as text does. The rest hangs below it.
function draw(round, names, room) {
  const [edges, boxes] = [[], []];
  let [row, right] = [0, 0];
  function place(node, parent) {
    const label = names.get(node.token).replaceAll("\n", "↵").replaceAll(" ", "·").slice(0, 16);
    const width = label.length * LETTER + PADDING;
    let x = parent ? parent.right + GAP : 2;
    const wraps = parent && node.kind !== "rejected" && x + width + GAP > room;
    if (wraps) [x, row] = [GAP, row + 1];
    const y = row * ROW + HEIGHT / 2 + 2;
    const box = shape("rect", { x, y: y - HEIGHT / 2, width, height: HEIGHT, rx: 7 });
    boxes.push(shape("g", { class: `node ${node.kind}` }, box, shape("text", { x: x + width / 2, y }, label)));
    if (parent) {
      const turn = (reach) => `c${reach} 0 ${reach} ${ROW / 2} 0 ${ROW / 2}`;
      const way = wraps ? `${turn(GAP / 2)}H${x}${turn(-GAP / 2)}` : `C${x} ${parent.y} ${parent.right} ${y} ${x} ${y}`;
      edges.unshift(shape("path", { d: `M${parent.right} ${parent.y}${way}`, class: node.kind }));
    }
    right = Math.max(right, x + width);
    return Object.assign(node, { right: x + width, y });
  }
  function branch(node, parent) {
    place(node, parent);
    if (!node.children.length) row += 1;
    for (const child of node.children) branch(child, node);
  }
  const path = acceptedPath(round);
  path.forEach((node, at) => place(node, path[at - 1]));
  row += 1;
  for (const node of path.reverse()) for (const child of node.children) branch(child, node);
  const size = { width: right + GAP / 2, height: row * ROW - (ROW - HEIGHT) + 4 };
  return shape("svg", { ...size, role: "img", "aria-label": "The round's tree" }, ...edges, ...boxes);
}
