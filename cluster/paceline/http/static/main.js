// The conversation and its form.

import { watchCluster } from "./cluster.js";
import { byId, element } from "./dom.js";
import { race } from "./race.js";
import { streamReply } from "./reply.js";
import { showRounds } from "./rounds.js";

const messages = [];
const number = (id) => (byId(id).value ? byId(id).valueAsNumber : null);

function setRunning(controller) {
  for (const id of ["send", "race", "clear"]) byId(id).disabled = Boolean(controller);
  byId("stop").hidden = !controller;
  byId("stop").onclick = () => controller.abort();
}

async function ask(run) {
  const turn = { role: "user", content: byId("prompt").value };
  const request = {
    messages: [...messages, turn],
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    speculation: { mode: byId("mode").value, budget: number("budget"), trace: true },
  };
  const [question, answer] = [element("div", "user", turn.content), element("div", "assistant")];
  const controller = new AbortController();
  byId("messages").append(question, answer);
  byId("prompt").value = "";
  byId("error").hidden = true;
  setRunning(controller);
  try {
    const reply = await run(answer, request, controller.signal);
    messages.push(turn, { role: "assistant", content: reply.text });
  } catch (error) {
    question.remove();
    answer.remove();
    byId("prompt").value ||= turn.content;
    byId("error").textContent = error.message;
    byId("error").hidden = controller.signal.aborted;
  }
  setRunning(null);
  byId("messages").scrollTop = byId("messages").scrollHeight;
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  ask(event.submitter === byId("race") ? race : streamReply);
};
byId("ask").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (event.target instanceof HTMLButtonElement) return;
  event.preventDefault();
  byId("send").click();
};
byId("clear").onclick = () => {
  messages.length = 0;
  for (const turn of document.querySelectorAll(".user, .assistant")) turn.remove();
  showRounds([], new Map(), 0);
};
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value);
  byId("key").value = "";
};
watchCluster();
