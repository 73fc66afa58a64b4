// Calls to the server that sent this page.

import { byId } from "./dom.js";

async function call(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    signal,
    method: body ? "POST" : "GET",
    body: JSON.stringify(body),
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
  });
  byId("key-form").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

export const json = async (path, body) => (await call(path, body)).json();

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const whole = (unread + piece.value).split("\n\n");
    unread = whole.pop();
    for (const event of whole) if (event.startsWith("data: {")) yield JSON.parse(event.slice(6));
  }
}

// Streams one reply, and calls `onProgress` with it as it grows.
export async function chat(request, signal, onProgress) {
  const body = { ...request, stream: true, return_token_ids: true };
  const reply = { text: "", shown: "", tokens: [], speed: 0 };
  let firstAt, firstTokens;
  for await (const chunk of events(await call("v1/chat/completions", body, signal))) {
    if (chunk.error) throw new Error(chunk.error.message);
    for (const { delta, token_ids } of chunk.choices) {
      reply.text += delta.content ?? "";
      reply.shown += (delta.reasoning ?? "") + (delta.content ?? "");
      reply.tokens.push(...(token_ids ?? []));
    }
    firstAt ??= performance.now();
    firstTokens ??= reply.tokens.length;
    reply.speed = (1000 * (reply.tokens.length - firstTokens)) / (performance.now() - firstAt) || 0;
    reply.speculation = chunk.speculation;
    onProgress(reply);
  }
  return reply;
}
