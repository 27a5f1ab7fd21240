// The conversation. Text from the user or the model only ever becomes text nodes, never markup.

import { byId, streamEvents } from "./api.js";

const settings = byId("settings");
const prompt = byId("prompt");
let history = [];
let running = null;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

// In each split, the odd pieces are the ones between the marks.
function inline(text) {
  return text.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).map((piece, i) => {
    if (i % 2 === 0) return piece;
    const code = piece.startsWith("`");
    return code ? element("code", "", piece.slice(1, -1)) : element("b", "", piece.slice(2, -2));
  });
}

function blocks(text) {
  return text.split(/^ *```[^`\n]*$\n?/m).flatMap((piece, i) => {
    if (i % 2) return [element("pre", "", piece.trimEnd())];
    return piece.trim() ? [element("p", "", ...inline(piece.trim()))] : [];
  });
}

function keepingScroll(change) {
  const view = byId("scroller");
  const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 48;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

class Answer {
  content = "";
  reasoning = "";
  usage = null;
  timings = null;
  started = performance.now();
  first = null;
  last = null;
  frame = null;
  thought = element("p");
  thinking = element("details", "", element("summary", "", "Reasoning"), this.thought);
  text = element("div", "text");
  figures = element("div", "figures");
  node = element("article", "assistant writing", this.thinking, this.text, this.figures);

  add(event) {
    const delta = event.choices[0]?.delta;
    if (!delta) return;
    this.content += delta.content ?? "";
    this.reasoning += delta.reasoning ?? "";
    this.usage = event.usage;
    this.timings = event.timings;
    this.last = { at: performance.now(), tokens: event.usage.completion_tokens };
    this.first ??= this.last;
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = null;
    keepingScroll(() => {
      this.thinking.hidden = !this.reasoning;
      this.thought.textContent = this.reasoning;
      this.text.replaceChildren(...blocks(this.content));
      if (this.usage) this.figures.replaceChildren(...this.measurements());
    });
  }

  measurements() {
    const { first, last, usage, timings } = this;
    const rate = ((last.tokens - first.tokens) * 1000) / (last.at - first.at);
    const cached = usage.prompt_tokens_details.cached_tokens;
    return [
      [`${Math.round(first.at - this.started)} ms`, "to first token"],
      [rate > 0 && rate < Infinity ? rate.toFixed(1) : "–", "tokens/s"],
      [`${last.tokens}`, "tokens"],
      [`${cached} of ${usage.prompt_tokens}`, "prompt tokens cached"],
      ...(timings?.draft_n ? [[`${timings.draft_n_accepted} of ${timings.draft_n}`, "drafts kept"]] : []),
    ].map(([value, label]) => element("span", "", element("b", "", value), ` ${label}`));
  }

  end(note, className) {
    this.draw();
    this.node.classList.remove("writing");
    if (note) keepingScroll(() => this.node.append(element("p", className, note)));
  }
}

function requestBody(messages) {
  const { system, ...numbers } = Object.fromEntries(new FormData(settings));
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  return {
    ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
    messages: system.trim() ? [{ role: "system", content: system }, ...messages] : messages,
    stream: true,
    stream_options: { continuous_usage_stats: true },
  };
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
}

async function ask(text) {
  const conversation = history;
  const question = { role: "user", content: text };
  const answer = new Answer();
  byId("welcome").hidden = true;
  byId("log").append(element("article", "user", text), answer.node);
  answer.draw();
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  setRunning(new AbortController());
  try {
    const body = requestBody([...conversation, question]);
    let cut = false;
    for await (const event of streamEvents("v1/chat/completions", body, running.signal)) {
      answer.add(event);
      cut ||= event.choices[0]?.finish_reason === "length";
    }
    answer.end(cut && "Reached the token limit", "note");
  } catch (error) {
    if (running.signal.aborted) answer.end("Stopped", "note");
    else answer.end(error.message, "error");
  }
  if (answer.content) conversation.push(question, { role: "assistant", content: answer.content });
  setRunning(null);
  prompt.focus();
}

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

function showSliders() {
  for (const output of settings.querySelectorAll("output")) {
    output.value = Number(output.previousElementSibling.value).toFixed(2);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = prompt.value.trim();
  if (!text || running) return;
  prompt.value = "";
  fitPrompt();
  ask(text);
};
prompt.oninput = fitPrompt;
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  running?.abort();
  history = [];
  byId("log").replaceChildren();
  byId("welcome").hidden = false;
  prompt.focus();
};
for (const button of byId("suggestions").children) {
  button.onclick = () => running || ask(button.textContent);
}
settings.oninput = showSliders;
settings.onsubmit = (event) => event.preventDefault();
showSliders();
