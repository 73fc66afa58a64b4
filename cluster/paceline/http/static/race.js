// The same request without drafts and then with them. In turn, or they would share each step.

import { bar, element } from "./dom.js";
import { streamReply } from "./reply.js";

export async function race(box, request, signal) {
  const lanes = ["off", "auto"].map((mode) => {
    const track = element("div", "track");
    return { mode, track, lane: element("div", "lane", element("h3", "", mode), track) };
  });
  const verdict = element("p", "verdict");
  box.append(element("div", "lanes", ...lanes.map(({ lane }) => lane)), verdict);

  const seed = Math.floor(Math.random() * 2 ** 31);
  const replies = [];
  for (const { mode, lane } of lanes) {
    const run = { ...request, seed, speculation: { mode, trace: true } };
    const onProgress = (reply) => {
      const speeds = [...replies, reply].map(({ speed }) => speed);
      speeds.forEach((speed, at) => {
        lanes[at].track.replaceChildren(bar(at ? "tree" : "off", speed / Math.max(...speeds, 1)));
      });
    };
    replies.push(await streamReply(lane, run, signal, onProgress));
  }
  const [plain, drafted] = replies;
  const same = String(plain.tokens) === String(drafted.tokens);
  const ratio = plain.speed ? `, at ${(drafted.speed / plain.speed).toFixed(2)}× the speed` : "";
  verdict.textContent = same ? `The same text${ratio}.` : `The texts parted${ratio}.`;
  return drafted;
}
