"use strict";
// Whatever the status says goes in as text, never as markup.
const STATUS = location.pathname.replace(/\/?$/, "/status");
const SIZES = { memory: "Memory", checkpoint: "Checkpoints", disk: "Disk" };
const HEALTH = { ready: "good", busy: "warn", starting: "warn" };
let shownAtMost = 12;

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const time = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);
const joined = (...parts) => parts.filter(Boolean).join(" · ");

function size(bytes) {
  const [unit, name] = bytes >= 1e9 ? [1e9, "GB"] : [1e6, "MB"];
  return `${(bytes / unit).toFixed(1)} ${name}`;
}

function make(tag, style, ...children) {
  const node = Object.assign(document.createElement(tag), { className: style });
  node.append(...children.filter(Boolean));
  return node;
}

function bar(whole, reused, computed) {
  const parts = Object.entries({ reused, computed }).map(([style, part]) => {
    const node = make("span", style);
    node.style.width = `${(100 * part) / Math.max(whole, 1)}%`;
    return node;
  });
  return make("div", "bar", ...parts);
}

const tile = (name, value, ...more) =>
  make("div", "", make("span", "dim", name), make("b", "", value), ...more);

function totals(status) {
  const { reused, computed } = status.prompt_tokens;
  const all = reused + computed;
  const share = all ? `${Math.floor((100 * reused) / all)}% reused` : "none yet";
  const counts = make("span", "dim", `${count(computed)} of ${count(all)} computed`);
  const tiles = [tile("Prompt tokens", share, bar(all, reused, computed), counts)];
  for (const [kind, name] of Object.entries(SIZES)) {
    const { held, budget } = status[`${kind}_bytes`];
    if (budget) {
      tiles.push(tile(name, size(held), bar(budget, held, 0), make("span", "dim", `of ${size(budget)}`)));
    }
  }
  const { temperature, ...others } = status.sampling;
  if (temperature) {
    const rest = Object.entries(others).map(([name, each]) => `${name} ${each.value} (${each.source})`);
    const value = `${temperature.value} (${temperature.source})`;
    tiles.push(tile("Default temperature", value, make("span", "dim", rest.join(", "))));
  }
  if (status.child) tiles.push(tile("Restarts", count(status.child.restarts)));
  return tiles;
}

function heading(request, style, ending) {
  const about = joined(new Date(request.time * 1000).toLocaleTimeString(), request.model);
  const parts = [make("b", "", request.api), make("span", "dim", about), make("span", `end ${style}`, ending)];
  return make("div", "line", ...parts);
}

function running(request) {
  const { prompt_tokens: prompt, state } = request;
  const read = request.read_tokens ?? 0;
  const reused = Math.min(request.reused_tokens ?? 0, read);
  const isReading = state === "reading" && prompt;
  return make(
    "li", "",
    heading(request, "", `${state}, ${time(request.seconds)}`),
    isReading && bar(prompt, reused, read - reused),
    isReading && make("div", "dim", `${count(read)} of ${count(prompt)} prompt tokens read`),
  );
}

function recent(request) {
  const { reused_tokens: reused, computed_tokens: computed, status, miss } = request;
  const ending = status === 200 ? time(request.seconds) : status ? `error ${status}` : "client left";
  const figures = [
    reused !== null && `${count(reused)} reused${request.source ? ` from ${request.source}` : ""}`,
    reused !== null && `${count(computed)} computed`,
    status === 200 && `queued ${time(request.queued_seconds)}`,
    request.first_token_seconds && `first token ${time(request.first_token_seconds)}`,
    request.tokens_per_second && `${count(Math.round(request.tokens_per_second))} tokens/s`,
  ].map((figure) => figure && figure.replaceAll(" ", "\u00a0"));
  const fixes = request.fixes.map((id) => id.slice(id.indexOf(".") + 1)).join(", ");
  return make(
    "li", "",
    heading(request, status === 200 ? "" : "bad", ending),
    reused !== null && bar(reused + computed, reused, computed),
    make("div", "dim", joined(...figures, fixes)),
    miss && make("div", "warn", `Cache miss: ${miss.cause}`),
  );
}

function fix({ id, state, reason, note, events }) {
  const acted = Object.entries(events).map(([action, times]) => `${count(times)} ${action}`).join(", ");
  const style = state === "skipped" ? "bad" : acted ? "good" : "dim";
  const why = note || (state === "skipped" && reason);
  const line = make("div", "line", make("span", "", id), make("span", `end ${style}`, acted || state));
  return make("li", "", line, why && make("div", "dim", why));
}

function fill(id, nodes, empty) {
  byId(id).replaceChildren(...(nodes.length ? nodes : [make("li", "dim", empty)]));
}

function setHealth(text, style) {
  Object.assign(byId("health"), { textContent: text, className: `badge ${style}` });
}

function show(status) {
  const { requests, servers, child } = status;
  const state = child?.state ?? "ready";
  const fixes = servers.flatMap((server) => server.fixes);
  // Skipped fixes come first, and then those that have acted.
  const weight = (each) => (each.state === "skipped" ? 2 : 0) + (Object.keys(each.events).length ? 1 : 0);
  setHealth(state === "starting" && child.restarts ? "restarting" : state, HEALTH[state]);
  byId("server").textContent = joined(...servers.map((server) => `${server.name} ${server.version}`));
  fill("totals", totals(status));
  fill("running", requests.running.map(running), "Nothing is running.");
  fill("recent", requests.recent.slice(0, shownAtMost).map(recent), "No request has ended yet.");
  fill("fixes", fixes.sort((a, b) => weight(b) - weight(a)).map(fix), "None.");
  byId("more").hidden = requests.recent.length <= shownAtMost;
}

async function refresh() {
  const main = document.querySelector("main");
  const key = sessionStorage.getItem("key");
  try {
    const headers = key ? { Authorization: `Bearer ${key}` } : {};
    const reply = await fetch(STATUS, { headers, cache: "no-store", signal: AbortSignal.timeout(5000) });
    const isLocked = [401, 403].includes(reply.status);
    byId("unlock").hidden = !isLocked;
    if (isLocked) {
      main.hidden = true;
      return setHealth(key ? "wrong key" : "locked", "warn");
    }
    const status = await reply.json();
    // Redrawing would take away what the reader is about to copy.
    if (main.hidden || getSelection().isCollapsed) show(status);
    Object.assign(main, { hidden: false, className: "" });
  } catch {
    main.className = "stale";
    setHealth("no answer", "bad");
  }
}

async function follow() {
  if (!document.hidden) await refresh();
  setTimeout(follow, 1000);
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  refresh();
});
byId("more").addEventListener("click", () => {
  shownAtMost = Infinity;
  refresh();
});
follow();
