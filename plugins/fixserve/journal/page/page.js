"use strict";
// Whatever the status says goes in as text, never as markup.
const STATUS = location.pathname.replace(/\/?$/, "/status");
const SIZES = { memory: "Memory", checkpoint: "Checkpoints", disk: "Disk" };
const SOURCES = { checkpoint: "checkpoints", disk: "the disk", memory: "memory" };
const HEALTH = { ready: "good", asleep: "dim", busy: "warn", starting: "warn", "not answering": "bad" };
const NOTICES = {
  asleep: "The server was idle, and has given its memory back. The next request starts it again.",
  "not answering": "The server's process is there, but it is suspended or does not answer.",
};
const FEW_REQUESTS = 12;
const CHARTED_REQUESTS = 60;
const view = { status: null, heardAt: null, showsAll: false, isLocked: false };

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const clock = (seconds) => new Date(seconds * 1000).toLocaleTimeString();
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const lastPart = (path) => path.replace(/^\/.*\//, "");
// A conversation's first request has nothing to reuse, so it is no miss to warn of.
const hasMissed = ({ miss }) => Boolean(miss) && miss.kind !== "new";

function time(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  return seconds < 120 ? `${seconds.toFixed(1)} s` : `${count(Math.round(seconds / 60))} min`;
}

function size(bytes) {
  const [unit, name] = bytes >= 1e9 ? [1e9, "GB"] : [1e6, "MB"];
  return `${(bytes / unit).toFixed(1)} ${name}`;
}

// Building and updating nodes

function make(tag, style, ...children) {
  const node = Object.assign(document.createElement(tag), { className: style });
  node.append(...children.filter(Boolean));
  return node;
}

function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

// Only what differs is changed, so that a selection in all the rest stays.
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old instanceof Text) return void (old.data = fresh.data);
  Object.assign(old, { className: fresh.className, title: fresh.title });
  old.style.cssText = fresh.style.cssText;
  const children = [...fresh.childNodes];
  [...old.childNodes].forEach((child, index) => (children[index] ? update(child, children[index]) : child.remove()));
  old.append(...children.slice(old.childNodes.length));
}

function fill(id, nodes, empty) {
  const list = byId(id);
  const wanted = nodes.length || !empty ? nodes : [keyed("", make("li", "dim", empty))];
  const keys = new Set(wanted.map((node) => node.dataset.key));
  [...list.children].filter((node) => !keys.has(node.dataset.key)).forEach((node) => node.remove());
  const kept = new Map([...list.children].map((node) => [node.dataset.key, node]));
  wanted.forEach((fresh, index) => {
    const node = kept.get(fresh.dataset.key) ?? fresh;
    update(node, fresh);
    if (list.children[index] !== node) list.insertBefore(node, list.children[index] ?? null);
  });
}

function setText(id, text, style = "") {
  const node = byId(id);
  if (node.textContent !== text) node.textContent = text;
  if (style) node.className = style;
}

function parts(dimension, whole, sizes) {
  return Object.entries(sizes).map(([style, part]) => {
    const node = make("span", style);
    node.style[dimension] = `${(100 * Math.max(part, 0)) / (whole || 1)}%`;
    return node;
  });
}

const bar = (whole, reused, computed) => make("div", "bar", ...parts("width", whole, { reused, computed }));

// The parts of the page

const tile = (name, value, ...more) =>
  keyed(name, make("div", "", make("span", "dim", name), make("b", "", value), ...more));

function modelLine({ model }) {
  if (!model) return keyed("", make("div", "dim", "No model is loaded."));
  const context = model.context_length && `context of ${count(model.context_length)} tokens`;
  const path = lastPart(model.id) !== model.id && model.id;
  return keyed("", make("div", "line", make("b", "", lastPart(model.id)), make("span", "dim", joined(context, path))));
}

function samplingLine({ sampling }) {
  const values = Object.entries(sampling).map(([name, each]) => `${name} ${each.value} (${each.source})`);
  return keyed("sampling", make("div", "dim", values.length && `Default ${values.join(", ")}`));
}

function savedTile({ tokens, seconds, by_source: sources }) {
  if (!tokens) return tile("Saved by fixserve", "nothing yet");
  const shares = Object.entries(sources).map(([source, each]) => `${count(each)} by ${SOURCES[source] ?? source}`);
  const wait = seconds !== null && make("div", "", `about ${time(seconds)}`);
  return tile("Saved by fixserve", `${count(tokens)} tokens`, wait, make("span", "dim", shares.join(", ")));
}

function totals(status) {
  const { reused, computed } = status.prompt_tokens;
  const all = reused + computed;
  const share = all ? `${Math.floor((100 * reused) / all)}% reused` : "none yet";
  const counts = make("span", "dim", `${count(computed)} of ${count(all)} computed`);
  const tiles = [savedTile(status.saved), tile("Prompt tokens", share, bar(all, reused, computed), counts)];
  for (const [kind, name] of Object.entries(SIZES)) {
    const { held, budget } = status[`${kind}_bytes`];
    if (budget) {
      tiles.push(tile(name, size(held), bar(budget, held, 0), make("span", "dim", `of ${size(budget)}`)));
    }
  }
  if (status.child) tiles.push(tile("Restarts", count(status.child.restarts)));
  return tiles;
}

function showChart(recentRequests) {
  const requests = recentRequests.filter((request) => request.seconds).slice(0, CHARTED_REQUESTS).reverse();
  const longest = Math.max(0, ...requests.map((request) => request.seconds));
  const columns = requests.map((request) => {
    const { seconds, queued_seconds: queued } = request;
    const firstToken = request.first_token_seconds ?? seconds;
    const heights = { queued, computed: firstToken - queued, writing: seconds - firstToken };
    const style = request.error ? "bad" : hasMissed(request) ? "warn" : "";
    const column = keyed(request.number, make("div", style, ...parts("height", longest, heights)));
    column.title = joined(clock(request.time), time(seconds), request.error?.reason ?? request.miss?.cause);
    return column;
  });
  const scale = `The longest took ${time(longest)}, and the newest is on the right. A line below marks a miss or an error.`;
  setText("scale", requests.length ? scale : "No request has ended yet.");
  byId("chart").ariaLabel = `The times of the last ${requests.length} requests, as the list below gives them.`;
  fill("chart", columns);
}

function heading(request, style, ending) {
  const { model, served_by: served } = request;
  const hasAnotherName = served && !["", "default_model", lastPart(served)].includes(lastPart(model));
  const about = joined(clock(request.time), served ? lastPart(served) : model, hasAnotherName && `asked for as ${model}`);
  return make("div", "line", make("b", "", request.api), make("span", "dim", about), make("span", `end ${style}`, ending));
}

function retries({ retried_after: causes }) {
  if (!causes.length) return null;
  const times = causes.length === 1 ? "" : ` ${causes.length} times`;
  return make("div", "warn", `Sent again${times}, as ${causes.at(-1)}.`);
}

function running(request) {
  const { prompt_tokens: prompt, state } = request;
  const read = request.read_tokens ?? 0;
  const reused = Math.min(request.reused_tokens ?? 0, read);
  const isReading = state === "reading" && prompt;
  const row = make(
    "li", "",
    heading(request, "", `${state}, ${time(request.seconds)}`),
    isReading && bar(prompt, reused, read - reused),
    isReading && make("div", "dim", `${count(read)} of ${count(prompt)} prompt tokens read`),
    retries(request),
  );
  return keyed(request.number, row);
}

function ending({ status, error, seconds, times }) {
  if (times > 1) return `error ${status}, ${count(times)} times`;
  if (error) return status >= 400 ? `error ${status}` : `broke off after ${time(seconds)}`;
  return status ? time(seconds) : `client left after ${time(seconds)}`;
}

function recent(request) {
  const { reused_tokens: reused, computed_tokens: computed, status, miss, error } = request;
  const figures = [
    miss?.kind === "new" && miss.cause,
    reused !== null && `${count(reused)} reused${request.source ? ` from ${request.source}` : ""}`,
    reused !== null && `${count(computed)} computed`,
    status === 200 && `queued ${time(request.queued_seconds)}`,
    request.first_token_seconds && `first token ${time(request.first_token_seconds)}`,
    request.tokens_per_second && `${count(Math.round(request.tokens_per_second))} tokens/s`,
  ].map((figure) => figure && figure.replaceAll(" ", "\u00a0"));
  const fixes = request.fixes.map((id) => id.slice(id.indexOf(".") + 1)).join(", ");
  const row = make(
    "li", "",
    heading(request, error ? "bad" : "", ending(request)),
    reused !== null && bar(reused + computed, reused, computed),
    make("div", "dim", joined(...figures, fixes)),
    retries(request),
    error && make("div", "bad", `${error.code}: ${error.reason}`),
    hasMissed(request) && make("div", "warn", `Cache miss: ${miss.cause}`),
    hasMissed(request) && make("div", "dim", miss.remedy),
  );
  return keyed(request.number, row);
}

function restart({ time: moment, cause }) {
  const when = make("span", "dim", new Date(moment * 1000).toLocaleString());
  return keyed(moment, make("li", "line", when, make("span", "", cause)));
}

function fix({ id, state, reason, note, events, latest, symptom, remedy }) {
  const acted = Object.entries(events).map(([action, times]) => `${count(times)} ${action}`).join(", ");
  const style = state === "skipped" ? "bad" : acted ? "good" : "dim";
  const details = Object.entries(latest).filter(([, detail]) => detail !== note);
  const why = note || (state !== "on" && reason);
  const row = make(
    "li", "",
    make("div", "line", make("b", "", id), make("span", `end ${style}`, acted || state)),
    make("div", "dim", `Without it: ${symptom} ${remedy && `The fix: ${remedy}`}`),
    ...details.map(([action, detail]) => make("div", "", `Last ${action}: ${detail}`)),
    why && make("div", state === "skipped" || note ? "warn" : "dim", why),
  );
  return keyed(id, row);
}

function showFixes(servers) {
  const fixes = servers.flatMap((server) => server.fixes);
  const skipped = fixes.filter((each) => each.state === "skipped");
  const acted = fixes.filter((each) => each.state !== "skipped" && Object.keys(each.events).length);
  const idle = fixes.filter((each) => !skipped.includes(each) && !acted.includes(each));
  fill("active", [...skipped, ...acted].map(fix), "No fix has had to act yet.");
  fill("idle", idle.map(fix), "None.");
  setText("others", `${idle.length} more fixes, which have recorded nothing or are off`);
}

// Following the server

function rowBeingRead() {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.anchorNode?.parentElement?.closest("li");
  const isScrolledIn = byId("recent").getBoundingClientRect().top < (view.showsAll ? innerHeight / 2 : 0);
  const rows = isScrolledIn ? [...document.querySelectorAll("#recent > li, #fixes li")] : [];
  return selected || document.querySelector("#recent > li:hover") || rows.find((row) => row.getBoundingClientRect().top >= 0);
}

function draw() {
  const { requests, servers, child } = view.status;
  const anchor = rowBeingRead();
  const top = anchor?.getBoundingClientRect().top;
  const anchorIndex = requests.recent.findIndex((request) => String(request.number) === anchor?.dataset.key);
  const shown = view.showsAll ? Infinity : Math.max(FEW_REQUESTS, anchorIndex + 1);
  const restarts = child?.latest_restarts ?? [];
  setText("server", joined(...servers.map((server) => `${server.name} ${server.version}`)));
  fill("model", [modelLine(view.status), samplingLine(view.status)]);
  fill("totals", totals(view.status));
  showChart(requests.recent);
  fill("running", requests.running.map(running), "Nothing is running.");
  fill("recent", requests.recent.slice(0, shown).map(recent), "No request has ended yet.");
  fill("restarts", restarts.map(restart));
  showFixes(servers);
  byId("restarted").hidden = !restarts.length;
  byId("fewer").hidden = !view.showsAll;
  byId("more").hidden = requests.recent.length <= FEW_REQUESTS;
  setText("more", view.showsAll ? "Show fewer" : "Show all");
  if (anchor?.isConnected) scrollBy(0, anchor.getBoundingClientRect().top - top);
}

function setHealth(text, style, notice = "") {
  setText("health", text, `badge ${style}`);
  setText("notice", notice, style === "dim" ? "plain" : style);
  byId("notice").hidden = !notice;
}

function headersWith(key) {
  // A header holds bytes, and a pasted key may have any character.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  return key ? { Authorization: `Bearer ${bytes}` } : {};
}

async function refresh() {
  const key = sessionStorage.getItem("key");
  try {
    const options = { headers: headersWith(key), cache: "no-store", signal: AbortSignal.timeout(5000) };
    const reply = await fetch(STATUS, options);
    view.isLocked = [401, 403].includes(reply.status);
    byId("unlock").hidden = !view.isLocked;
    if (view.isLocked) {
      document.querySelector("main").hidden = true;
      return setHealth(key ? "wrong key" : "locked", "warn");
    }
    if (!reply.ok) throw new Error(reply.statusText);
    view.status = await reply.json();
  } catch {
    const since = view.heardAt ? `No answer since ${view.heardAt.toLocaleString()}. Below is the last one.` : "No answer yet.";
    return setHealth("no answer", "bad", `${since} This page goes on once the server is back.`);
  }
  view.heardAt = new Date();
  const { state = "ready", restarts } = view.status.child ?? {};
  setHealth(state === "starting" && restarts ? "restarting" : state, HEALTH[state], NOTICES[state]);
  document.querySelector("main").hidden = false;
  draw();
}

async function follow() {
  try {
    // A locked page has nothing to ask until it is given a key.
    if (!document.hidden && !view.isLocked) await refresh();
  } finally {
    setTimeout(follow, 1000);
  }
}

function toggleAll() {
  view.showsAll = !view.showsAll;
  draw();
  if (!view.showsAll) byId("more").scrollIntoView({ block: "nearest" });
}

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", byId("key").value.trim());
  view.isLocked = false;
  refresh();
});
byId("more").addEventListener("click", toggleAll);
byId("fewer").addEventListener("click", toggleAll);
follow();
