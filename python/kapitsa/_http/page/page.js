
// The conversation and the key live only in these variables.
let messages = [];
let key = "";
let running = null; // the AbortController of the reply in progress
let proposers = new Map(); // the conversation's tokens from each

class Reply {
  constructor(model) {
    this.model = model;
    this.element = add(byId("turns"), "article", { class: "reply", "aria-busy": "true" });
    this.fold = add(this.element, "details", { hidden: "" });
    add(this.fold, "summary", {}, "Reasoning");
    [this.reasoning, this.answer] = [this.fold, this.element].map((parent) => ({
      text: "",
      markdown: add(parent, "div", { class: "markdown" }),
      tokens: add(parent, "div", { class: "tokens" }),
    }));
    this.figures = add(this.element, "p", { class: "figures" });
    this.state = "waiting for the first token";
    this.waiting = []; // tokens that are not on the page yet
    this.count = this.rounds = this.seconds = 0;
    this.draw();
  }

  take({ delta, tokens = [], finish_reason: ending }) {
    this.reasoning.text += delta.reasoning_content ?? "";
    this.answer.text += delta.content ?? "";
    if (tokens.length > 0) {
      this.first ??= { time: performance.now(), count: tokens.length };
      this.seconds = (performance.now() - this.first.time) / 1000;
      this.count += tokens.length;
      this.rounds = tokens.at(-1).round;
      this.state = "";
      this.waiting.push(...tokens);
      if (this.reasoning.text || this.answer.text) this.placeTokens();
    }
    if (ending) this.state = ending === "length" ? "cut off at its limit" : "";
    this.ended ||= Boolean(ending);
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  placeTokens() {
    const part = this.reasoning.text && !this.answer.text ? this.reasoning : this.answer;
    for (const { text, proposer, round } of this.waiting.splice(0)) {
      proposers.set(proposer, (proposers.get(proposer) ?? 0) + 1);
      const colour = colourAt([...proposers.keys()].indexOf(proposer));
      add(part.tokens, "span", { class: colour, title: `Round ${round}: ${proposer}` }, text);
    }
  }

  draw() {
    cancelAnimationFrame(this.frame);
    this.frame = null;
    this.fold.hidden = !this.reasoning.text;
    for (const part of [this.reasoning, this.answer]) {
      if (part.drawn !== part.text) showMarkdown(part.markdown, (part.drawn = part.text));
    }
    const figures = [this.model, this.count > 0 && `${this.count} token${this.count > 1 ? "s" : ""}`];
    if (this.seconds > 0 && this.count > this.first.count) {
      figures.push(`${((this.count - this.first.count) / this.seconds).toFixed(1)} tokens/s`);
    }
    if (this.rounds > 0) figures.push(`${((this.count - 1) / this.rounds).toFixed(2)} tokens a round`);
    this.figures.textContent = [...figures, this.state].filter(Boolean).join(" · ");
    showColours();
  }

  finish(state) {
    this.state = state ?? this.state;
    this.placeTokens();
    this.draw();
    this.element.removeAttribute("aria-busy");
  }
}

let following = true; // until the reader scrolls up
let lastTop = 0;

function showColours() {
  const [on, scroller] = [byId("colours").checked, byId("scroller")];
  document.body.classList.toggle("coloured", on);
  byId("legend").hidden = !on || proposers.size === 0;
  showLegend([...proposers]);
  if (following) scroller.scrollTop = scroller.scrollHeight;
}

function noteScroll() {
  const { scrollTop, scrollHeight, clientHeight } = byId("scroller");
  following = scrollHeight - scrollTop - clientHeight < 8 || (following && scrollTop >= lastTop);
  lastTop = scrollTop;
}

async function call(path, options = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { "x-api-key": key }) };
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401) {
    byId("unlock").hidden = false;
    byId("key").focus();
    throw new Error(key ? "That is not this server's API key." : "This server needs its API key.");
  }
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let text = "", read; !(read = await reader.read()).done; ) {
    const events = (text + read.value).split("\n\n");
    text = events.pop();
    for (const event of events) if (event.startsWith("data: {")) yield JSON.parse(event.slice(6));
  }
}

async function stream(reply, asked, signal) {
  const body = {
    model: reply.model,
    messages: asked,
    stream: true,
    stream_options: { include_proposers: true },
  };
  const options = { method: "POST", body: JSON.stringify(body), signal };
  for await (const chunk of chunksOf(await call("v1/chat/completions", options))) {
    if (chunk.error) throw new Error(chunk.error.message);
    if (!signal.aborted) reply.take(chunk.choices[0]);
  }
  if (!reply.ended) throw new Error("The connection was lost.");
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
}

async function send() {
  const content = byId("message").value;
  if (running || content.trim() === "" || !byId("model").value) return;
  const [conversation, question] = [messages, { role: "user", content }];
  const bubble = add(byId("turns"), "p", { class: "question", dir: "auto" }, content);
  byId("message").value = byId("error").textContent = byId("announcer").textContent = "";
  following = true;
  const [reply, controller] = [new Reply(byId("model").value), new AbortController()];
  setRunning(controller);
  try {
    await stream(reply, [...conversation, question], controller.signal);
    reply.finish();
  } catch (error) {
    reply.finish(controller.signal.aborted ? "stopped" : "failed");
    if (!controller.signal.aborted) byId("error").textContent = error.message;
  }
  setRunning(null);
  if (conversation !== messages) return;
  if (reply.count > 0) {
    conversation.push(question, { role: "assistant", content: reply.answer.text });
    byId("announcer").textContent = reply.answer.markdown.textContent;
  } else {
    // Nothing came of it, so the question goes back to be changed or sent again.
    bubble.remove();
    reply.element.remove();
    byId("message").value = [content, byId("message").value].filter(Boolean).join("\n");
  }
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    const models = data.filter((model) => model.task !== "embed" && model.task !== "rerank");
    const chosen = byId("model").value || models.find((model) => model.task)?.id;
    cleared("model");
    for (const { id } of models) add(byId("model"), "option", { value: id }, id).selected = id === chosen;
    byId("unlock").hidden = true;
    byId("error").textContent = models.length > 0 ? "" : "This server has no model to chat with.";
    byId("message").focus();
  } catch (error) {
    byId("error").textContent = error.message;
  }
}

function reset() {
  running?.abort();
  [messages, proposers] = [[], new Map()];
  cleared("turns");
  byId("error").textContent = "";
  showColours();
  byId("message").focus();
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else send();
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
byId("unlock").onsubmit = (event) => {
  event.preventDefault();
  key = byId("key").value.trim().replace(/[^ -~]/g, "?"); // a header takes nothing else
  listModels();
};
document.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};
byId("reset").onclick = reset;
byId("colours").onchange = showColours;
byId("scroller").onscroll = noteScroll;
byId("openai-url").textContent = new URL("v1", location.href).href;
byId("anthropic-url").textContent = new URL(".", location.href).href.slice(0, -1);
showColours();
listModels();
