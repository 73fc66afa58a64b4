// Calls to the server that sent this page.

import { byId } from "./dom.js";

const [RETRY_MS, MAX_RETRIES, SILENT_MS] = [1000, 120, 60_000];

// The server's last word on a request. Any other failure may pass.
class Refusal extends Error {}

async function call(path, body, signal, headers) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    signal,
    method: body ? "POST" : "GET",
    body: JSON.stringify(body),
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }), ...headers },
  });
  const { ok, status } = response;
  byId("key-form").hidden = status !== 401;
  if (ok) return response;
  // A proxy's errors are not JSON.
  const { error } = await response.json().catch(() => ({}));
  const Failure = status === 429 || status >= 500 ? Error : Refusal;
  throw new Failure(error?.message ?? `The server answered ${status}.`);
}

export const json = async (path, body) => (await call(path, body)).json();

// A live ingress sends keep-alives, but a machine that is lost closes no connection.
function read(reader) {
  const timer = setTimeout(() => reader.cancel(), SILENT_MS);
  return reader.read().finally(() => clearTimeout(timer));
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await read(reader)).done; ) {
    const whole = (unread + piece.value).split("\n\n");
    unread = whole.pop();
    for (const event of whole) {
      const [id, data] = [/^id: (.*)/m, /^data: (.*)/m].map((line) => line.exec(event)?.[1]);
      if (data === "[DONE]") return;
      if (data) yield { id, chunk: JSON.parse(data) };
    }
  }
  throw new Error("The stream was cut off.");
}

// A stream that breaks is asked for again, from its last event.
async function* chunks(body, signal, onBreak) {
  let [headers, begun] = [{}, false];
  for (let retries = 0; ; retries++) {
    try {
      const response = await call("v1/chat/completions", body, signal, headers);
      begun = true;
      for await (const { id, chunk } of events(response)) {
        if (chunk.error) throw new Refusal(chunk.error.message);
        [headers, retries] = [{ "Last-Event-ID": id }, 0];
        yield chunk;
      }
      return;
    } catch (error) {
      if (!begun || error instanceof Refusal || signal.aborted || retries === MAX_RETRIES) throw error;
    }
    onBreak();
    await new Promise((resume) => setTimeout(resume, RETRY_MS));
  }
}

// Streams one reply, and calls `onProgress` with it as it grows.
export async function chat(request, signal, onProgress) {
  const body = { ...request, stream: true, return_token_ids: true };
  const reply = { text: "", shown: "", tokens: [], speed: 0 };
  let firstAt, firstTokens;
  for await (const chunk of chunks(body, signal, () => onProgress({ ...reply, broken: true }))) {
    for (const { delta, token_ids, finish_reason } of chunk.choices) {
      reply.text += delta.content ?? "";
      reply.shown += (delta.reasoning ?? "") + (delta.content ?? "");
      reply.tokens.push(...(token_ids ?? []));
      reply.cut = finish_reason === "length";
    }
    firstAt ??= performance.now();
    firstTokens ??= reply.tokens.length;
    reply.speed = (1000 * (reply.tokens.length - firstTokens)) / (performance.now() - firstAt) || 0;
    reply.speculation = chunk.speculation;
    onProgress(reply);
  }
  return reply;
}
