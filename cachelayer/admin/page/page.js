// Whatever the server says reaches the page as textContent, never as markup.
const $ = (id) => document.getElementById(id);
const BASE = location.origin + location.pathname.replace(/\/?$/, "/");
const POINTS = 40;
const rates = new Map();
let previous, timer;

function start() {
  if (location.hash.startsWith("#token=")) {
    sessionStorage.cachelayerToken = location.hash.slice(7);
    history.replaceState(null, "", location.pathname);
  }
  refresh();
}

async function call(path, body) {
  const headers = { "X-Cachelayer": "1", "Content-Type": "application/json" };
  if (sessionStorage.cachelayerToken) headers.Authorization = `Bearer ${sessionStorage.cachelayerToken}`;
  const signal = AbortSignal.timeout(body ? 60_000 : 10_000);
  const response = await fetch(BASE + path, { headers, signal, method: body ? "POST" : "GET", body: JSON.stringify(body) });
  $("login").hidden = response.status !== 401;
  if (!$("login").hidden) $("token").focus();
  if ([401, 403].includes(response.status) && !body) document.querySelector("main").hidden = true;
  const answer = await response.json().catch(() => ({ error: `the site answered ${response.status}, but not in JSON` }));
  if (answer.error) throw new Error(answer.error);
  return answer;
}

function say(id, text, isBad) {
  if ($(id).textContent !== text) $(id).textContent = text;
  $(id).classList.toggle("bad", Boolean(isBad));
}

const count = (n) => n.toLocaleString("en", { maximumFractionDigits: n < 10 ? 1 : 0 });
const percent = (ratio) => `${Math.round(100 * ratio)}%`;
const bytes = (n) => (n < 1e3 ? `${n} B` : n < 1e6 ? `${count(n / 1e3)} kB` : `${count(n / 1e6)} MB`);
const listed = (figures) => Object.entries(figures).map(([k, n]) => `${k.replaceAll("_", " ")}: ${count(n)}`).join(", ");
const processes = (n) => `${n} process${n === 1 ? "" : "es"}`;

function span(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]].find(([size]) => seconds >= size) ?? [1e-3, "ms"];
  return `${count(Math.max(0, seconds) / size)} ${unit}`;
}

function make(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function chart(points = [], label) {
  const [svg, line] = ["svg", "polyline"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  const top = Math.max(...points, 1e-9), step = 100 / Math.max(points.length - 1, 1);
  line.setAttribute("points", points.map((y, x) => `${x * step},${19 - (18 * y) / top}`).join(" "));
  const attributes = { viewBox: "0 0 100 20", preserveAspectRatio: "none", role: "img", "aria-label": label };
  for (const name in attributes) svg.setAttribute(name, attributes[name]);
  svg.append(line);
  return svg;
}

// Rows are kept and updated, so that focus and a selection survive a refresh.
function fill(id, items, columns) {
  const table = $(id), labels = Object.keys(columns);
  table.parentElement.hidden = !items.length;
  if (!table.tHead) {
    table.append(make("thead", make("tr", ...labels.map((label) => make("th", label)))), make("tbody"));
  }
  const body = table.tBodies[0], focused = document.activeElement.ariaLabel;
  while (body.rows.length > items.length) body.deleteRow(-1);
  items.forEach((item, index) => {
    const row = body.rows[index] ?? body.insertRow();
    labels.forEach((label, column) => {
      const cell = row.cells[column] ?? row.insertCell(), content = columns[label](item);
      cell.dataset.label = label;
      cell.classList.toggle("text", ["Name", "What", "By", "Process", "Figures", "Not stored", "Tables", "Path", "View"].includes(label));
      const isSame = content instanceof Node ? content.isEqualNode(cell.firstChild) : content === cell.textContent;
      if (!isSame) cell.replaceChildren(content);
    });
  });
  [...body.querySelectorAll("button")].find((button) => button.ariaLabel === focused)?.focus({ preventScroll: true });
}

function invalidateButton(kind, name) {
  const button = make("button", "Invalidate");
  button.setAttribute("aria-label", `Invalidate ${name}`);
  button.onclick = () => invalidate({ [kind]: [name] }, name);
  return button;
}

function noteRates(state) {
  const now = { "total reads": state.total.reads, "total loads": state.total.loads };
  for (const [name, stats] of Object.entries(state.functions)) now[`of ${name}`] = stats.reads;
  for (const name in previous && state.at > previous.at ? now : {}) {
    const rate = Math.max(0, now[name] - (previous.counts[name] ?? now[name])) / (state.at - previous.at);
    rates.set(name, [...(rates.get(name) ?? []), rate].slice(-POINTS));
  }
  previous = { at: state.at, counts: now };
}

function show(state) {
  noteRates(state);
  const { total } = state;
  const tile = (label, ...content) => make("div", make("dt", label), make("dd", ...content));
  const rateTile = (label, name) => tile(label, count(rates.get(name)?.at(-1) ?? 0), chart(rates.get(name), label));
  document.querySelector("main").hidden = false;
  $("namespace").textContent = state.namespace;
  say("health", state.warnings[0] ?? `${state.server} is up · ${processes(state.processes.length)}`, state.warnings[0]);
  $("tiles").replaceChildren(
    rateTile("Reads a second", "total reads"),
    rateTile("Loads a second", "total loads"),
    tile("Local hits", percent(total.local_hit_ratio)),
    tile("Shared hits", percent(total.shared_hit_ratio)),
    tile("Server round trip", span(state.latency_seconds)),
    tile("Errors", count(total.errors)),
  );
  fill("functions", Object.entries(state.functions).map(([name, stats]) => ({ name, ...stats })), {
    Name: (f) => f.name,
    Reads: (f) => count(f.reads),
    Trend: (f) => chart(rates.get(`of ${f.name}`), "Reads a second"),
    "Local hits": (f) => percent(f.local_hit_ratio),
    "Shared hits": (f) => percent(f.shared_hit_ratio),
    Loads: (f) => count(f.loads),
    "Load time": (f) => span(f.mean_load_seconds),
    Coalesced: (f) => count(f.coalesced),
    Errors: (f) => count(f.errors),
    "Size, mean / largest": (f) => `${bytes(f.mean_result_bytes)} / ${bytes(f.largest_result)}`,
    "Not stored": (f) => listed(f.bypassed),
    Action: (f) => invalidateButton("functions", f.name),
  });
  fill("pages", state.pages, {
    Path: (p) => p.path,
    Requests: (p) => count(p.requests),
    Action: (p) => (p.path.includes("…") ? "" : invalidateButton("pages", p.path)),
  });
  fill("splits", state.splits, { Name: (s) => s.name, View: (s) => s.view, Renders: (s) => count(s.renders) });
  fill("tables", state.tables, { Name: (t) => t.name, Invalidations: (t) => count(t.invalidations) });
  fill("dependencies", Object.entries(state.functions).filter(([, stats]) => stats.tables.length), {
    Name: ([name]) => name,
    Tables: ([, stats]) => stats.tables.join(", "),
  });
  fill("parts", state.parts, { Name: (p) => p.name, Kind: (p) => p.kind, Figures: (p) => listed(p.figures) });
  fill("invalidations", state.invalidations, {
    When: (e) => `${span(Math.max(1, state.at - e.at))} ago`,
    What: (e) => e.targets.map((t) => t.join(" ").trim()).join(", ") + (e.count > e.targets.length ? `, ${e.count} in all` : ""),
    By: (e) => e.by,
  });
  fill("hot_keys", state.hot_keys, { Name: (k) => k.name, Reads: (k) => count(k.reads) });
  fill("processes", state.processes, {
    Process: (p) => p.process,
    "Up for": (p) => span(state.at - p.started),
    Reads: (p) => count(p.reads),
    "Local tier": (p) => (p.enabled ? `${count(p.local_entries)} entries, ${bytes(p.local_bytes)}` : "caching is off"),
    Invalidations: (p) => (p.hears_messages ? "by message" : "polled"),
  });
}

async function refresh() {
  try {
    show(await call("api/state"));
  } catch (error) {
    if ($("login").hidden) say("health", `No figures: ${error.message}`, true);
    else if (sessionStorage.cachelayerToken) say("health", "That token is wrong.", true);
    else say("health", "Enter the token.");
  }
  clearTimeout(timer);
  if ($("live").checked && $("login").hidden && !document.hidden) timer = setTimeout(refresh, 2000);
}

async function invalidate(targets, label) {
  say("result", "Waiting for every process…");
  $("result").scrollIntoView({ block: "nearest" });
  try {
    const { confirmed, warnings } = await call("api/invalidate", targets);
    say("result", [`Invalidated ${label}; ${processes(confirmed)} confirmed.`, ...warnings].join(" But "), warnings[0]);
  } catch (error) {
    say("result", `Failed: ${error.message}`, true);
  }
  refresh();
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.cachelayerToken = $("token").value.replace(/[^!-~]/g, "");
  refresh();
};
$("invalidate").onsubmit = (event) => {
  event.preventDefault();
  const name = $("name").value.trim();
  invalidate({ [$("kind").value]: [name] }, name);
};
$("kind").onchange = () => {
  $("name").placeholder = $("kind").value === "pages" ? "/news/7, /news/* or a full URL" : "";
};
$("clear").onclick = () => {
  if (confirm(`Clear all of ${$("namespace").textContent}? Every page will be computed again.`)) {
    invalidate({ everything: true }, "everything");
  }
};
$("live").onchange = document.onvisibilitychange = refresh;
window.onhashchange = start;
start();
