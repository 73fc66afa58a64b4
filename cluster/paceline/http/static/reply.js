// A reply: text while it streams, then tokens coloured by where they came from.

import { chat, json } from "./api.js";
import { byId, count, element } from "./dom.js";
import { showRounds } from "./rounds.js";

export async function streamReply(box, request, signal, onProgress = () => {}) {
  const [text, figures] = [element("div", "text"), element("div", "figures")];
  box.append(text, figures);
  const reply = await chat(request, signal, (reply) => {
    text.textContent = reply.shown;
    const speed = reply.broken ? "reconnecting…" : `${reply.speed.toFixed(0)} tokens/s`;
    figures.textContent = `${count(reply.tokens.length, "token")} · ${speed}`;
    byId("messages").scrollTop = byId("messages").scrollHeight;
    onProgress(reply);
  });
  const { rounds, accepted, trace } = reply.speculation;
  if (rounds) figures.append(` · ${(1 + accepted / rounds).toFixed(2)} a round`);
  if (reply.cut) {
    const limit = reply.tokens.length === request.max_tokens ? "the limit in Tokens" : "the end of the context";
    box.append(element("p", "notice", `Cut off at ${limit}.`));
  }
  await colour(text, reply, trace);
  return reply;
}

async function colour(text, { tokens, cut }, trace) {
  const drafts = [...new Set(trace.flatMap((round) => round.tokens))];
  const all = [...tokens, ...drafts];
  const spelt = await json("detokenize", { tokens: all, return_token_strs: true }).catch(() => null);
  if (!spelt) return; // The reply is whole, and only stays plain.
  const { pieces, token_strs } = spelt;
  const names = new Map(all.map((token, index) => [token, token_strs[index]]));
  if (!cut) pieces[tokens.length - 1] = ""; // The end token is not text.
  const spans = tokens.map((_, index) => element("span", "token own", pieces[index]));

  let next = 1; // The first token comes from the prompt's step, not from a round.
  const rounds = trace.map((round) => {
    const [from, to] = [next, (next += round.accepted + 1)];
    for (const span of spans.slice(from, to - 1)) span.className = "token drafted";
    return { ...round, kept: tokens.slice(from, to), spans: spans.slice(from, to) };
  });
  rounds.forEach((round, index) => {
    for (const span of round.spans) span.onclick = () => showRounds(rounds, names, index);
  });
  text.replaceChildren(...spans);
  const forks = ({ parents }) => parents.length - new Set(parents).size;
  const interest = rounds.map((round) => Math.min(round.accepted, 3) * (1 + forks(round)));
  showRounds(rounds, names, interest.indexOf(Math.max(...interest)));
}
