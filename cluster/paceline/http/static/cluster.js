// The replicas and the router's choices, once a second.

import { json } from "./api.js";
import { bar, byId, count, element } from "./dom.js";

const MODES = ["tree", "chain", "off"];
const WINDOW = 4; // Reports come about once a second, so a rate needs a few of them.
const history = [];

export async function watchCluster() {
  try {
    if (!document.hidden) {
      byId("model").textContent ||= (await json("v1/models")).data[0].id;
      show(await json("v1/cluster"));
    }
  } catch (error) {
    byId("pools").textContent = error.message;
    byId("replicas").replaceChildren();
  }
  setTimeout(watchCluster, 1000);
}

function show({ targets, drafters, ingresses, routers }) {
  history.push({ at: performance.now(), replicas: [...targets, ...drafters] });
  history.splice(0, history.length - WINDOW);
  const nodes = new Set([targets, drafters, ingresses, routers].flat().map(({ node }) => node));
  byId("pools").textContent = [
    count(targets.length, "target"),
    count(drafters.length, "drafter"),
    count(ingresses.length, "ingress", "ingresses"),
    count(nodes.size, "node"),
  ].join(" · ");
  byId("replicas").replaceChildren(...targets.map(targetRow), ...drafters.map(drafterRow));
  if (targets[0]?.learning) byId("replicas").append(learningRow(targets[0].learning));
}

function rate(replica, field) {
  const before = history[0].replicas.find(({ id }) => id === replica.id) ?? replica;
  return (1000 * (replica[field] - before[field])) / (history.at(-1).at - history[0].at) || 0;
}

function row(role, replica, figures, ...rest) {
  const name = element("span", "name", `${role} `, element("code", "muted", replica.id));
  const summary = [count(replica.requests, "request"), ...figures].join(" · ");
  return element("div", "replica", name, element("span", "muted", summary), ...rest);
}

function targetRow(target) {
  const rounds = target.rounds_by_mode;
  const total = MODES.reduce((sum, mode) => sum + rounds[mode], 0);
  const speed = `${rate(target, "generated_tokens").toFixed(0)} tokens/s`;
  const plans = Object.entries(target.plans).map(([plan, requests]) =>
    element("span", "chip", `${requests} × ${plan}`),
  );
  return row(
    "Target",
    target,
    [speed, `cache ${(100 * target.cache_usage).toFixed(0)}%`],
    element("div", "track", ...MODES.map((mode) => bar(mode, rounds[mode] / total || 0))),
    element("span", "keys", ...MODES.map((m) => element("span", `key ${m}`, `${m} ${rounds[m]}`))),
    element("span", "plans", ...(plans.length ? plans : [element("span", "muted", "idle")])),
  );
}

function drafterRow(drafter) {
  const busy = Math.min(rate(drafter, "busy_seconds"), 1);
  const track = element("div", "track", bar("chain", busy));
  return row("Drafter", drafter, [`${(100 * busy).toFixed(0)}% busy`], track);
}

function learningRow({ replies, cycles, step, steps, promotions, serving }) {
  const figures = [
    count(replies, "reply", "replies"),
    steps ? `cycle ${cycles + 1}, step ${step} of ${steps}` : "waiting for more",
    count(promotions, "promotion"),
    ...(serving ? [`${serving.toFixed(2)} tokens a round`] : []),
  ];
  const summary = element("span", "muted", figures.join(" · "));
  const track = element("div", "track", bar("tree", step / steps || 0));
  return element("div", "replica", element("span", "name", "Learning"), summary, track);
}
