// Stepping through a reply's rounds, each drawn as the tree that was verified.

import { byId, count, element, shape } from "./dom.js";

const [ROW, HEIGHT, GAP, LETTER, PADDING] = [38, 26, 26, 7.9, 18];
const slider = byId("round");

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
    byId("tree").replaceChildren(round ? draw(round, names) : element("p", "empty", "No rounds."));
  };
  slider.oninput = () => show(slider.valueAsNumber);
  byId("previous").onclick = () => show(slider.valueAsNumber - 1);
  byId("next").onclick = () => show(slider.valueAsNumber + 1);
  show(index);
}

// The anchor, its drafts, and after the accepted path the token that the target chose itself.
function grow({ anchor, tokens, parents, kept }) {
  const nodes = [anchor, ...tokens].map((token) => ({ token, kind: "rejected", children: [] }));
  parents.forEach((parent, at) => nodes[parent]?.children.push(nodes[at]));
  let node = Object.assign(nodes[0], { kind: "anchor" });
  for (const token of kept.slice(0, -1)) {
    node = node.children.find((child) => child.token === token);
    node.kind = "drafted";
  }
  node.children.unshift({ token: kept.at(-1), kind: "own", children: [] });
  return nodes[0];
}

function draw(round, names) {
  const [edges, boxes] = [[], []];
  let [rows, right] = [0, 0];
  function place(node, x) {
    const label = names.get(node.token).replaceAll("\n", "↵").replaceAll(" ", "·").slice(0, 16);
    const [y, width] = [rows * ROW + HEIGHT / 2 + 2, label.length * LETTER + PADDING];
    boxes.push(
      shape(
        "g",
        { class: `node ${node.kind}` },
        shape("rect", { x, y: y - HEIGHT / 2, width, height: HEIGHT, rx: 7 }),
        shape("text", { x: x + width / 2, y }, label),
      ),
    );
    right = Math.max(right, x + width);
    if (!node.children.length) rows += 1;
    for (const child of node.children) {
      const [from, to] = [x + width, x + width + GAP];
      const end = place(child, to);
      const d = `M${from} ${y}C${to} ${y} ${from} ${end} ${to} ${end}`;
      edges[child.kind === "rejected" ? "unshift" : "push"](shape("path", { d, class: child.kind }));
    }
    return y;
  }
  place(grow(round), 2);
  const size = { width: right + 2, height: rows * ROW - (ROW - HEIGHT) + 4 };
  return shape("svg", { ...size, role: "img", "aria-label": "The round's tree" }, ...edges, ...boxes);
}
