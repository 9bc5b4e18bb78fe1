// Everything shown here is read from the responses. Only the name of the policy that refused is the demo's addition.
const caller = document.getElementById("caller");
const panel = document.getElementById("response");
const usage = document.getElementById("usage");
const MOST_IN_A_DRAIN = 2000;
const TRAIL = 16;

function request(stop) {
  const { method, path, body } = stop.dataset;
  const headers = { Accept: "application/json", "Content-Type": "application/json", "X-Demo": "1" };
  const session = caller.value === "session";
  if (session) headers["X-CSRFToken"] = document.body.dataset.csrf;
  else if (caller.value) headers.Authorization = `Token ${caller.value}`;
  return fetch(path, { method, headers, body: body || null, cache: "no-store", credentials: session ? "include" : "omit" });
}

function duration(seconds) {
  if (seconds < 120) return `${seconds} s`;
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
  return `${Math.ceil(seconds / 3600)} h`;
}

function countDown(stop, seconds) {
  clearInterval(stop.timer);
  const label = stop.querySelector(".wait");
  const end = Date.now() + seconds * 1000;
  label.textContent = "";
  if (!seconds) return;
  const tick = () => {
    const left = Math.ceil((end - Date.now()) / 1000);
    label.textContent = left > 0 ? `Wait ${duration(left)}` : "Try again now";
    if (left <= 0) clearInterval(stop.timer);
  };
  stop.timer = setInterval(tick, 250);
  tick();
}

// Links to the policy that refused, or else to the stop's own. Returns whether the headers can describe that policy.
function linkPolicy(stop, response) {
  const refusing = response.headers.get("X-Demo-Policy");
  const link = document.getElementById("policies").content.querySelector(`[data-policy="${refusing ?? stop.dataset.policy}"]`);
  if (link) stop.querySelector(".what a")?.replaceWith(link.cloneNode(true));
  return refusing || !link?.hasAttribute("data-unreported");
}

// Reads the limits again, since they may have been changed in the admin.
async function refreshPolicies() {
  const response = await fetch("/").catch(() => null);
  if (!response?.ok) return;
  const fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("policies");
  document.getElementById("policies").replaceWith(fresh);
  for (const link of document.querySelectorAll(".what a")) {
    const current = fresh.content.querySelector(`[href="${link.getAttribute("href")}"]`);
    if (current && current.innerHTML !== link.innerHTML) link.replaceWith(current.cloneNode(true));
  }
}

function show(stop, response, kind) {
  const limit = response.headers.get("X-RateLimit-Limit");
  const left = response.headers.get("X-RateLimit-Remaining");
  stop.dataset.kind = kind;
  const whose = linkPolicy(stop, response) ? "" : " (another limit)";
  stop.querySelector(".left").textContent = limit ? `${left} of ${limit} left${whose}` : "Not counted";
  stop.querySelector(".verdict").textContent = response.status;
  stop.querySelector("progress").value = limit ? left / limit : 0;
  countDown(stop, Number(response.headers.get("Retry-After")));
}

async function describe(response) {
  const headers = [...response.headers].filter(([name]) => /^(x-ratelimit|retry-after|content-type)/.test(name));
  const head = [`${response.status} ${response.statusText}`, ...headers.map((pair) => pair.join(": "))].join("\n");
  panel.textContent = head;
  let shown = head;
  const append = (text) => panel.textContent === shown && (panel.textContent = shown += text);
  append("\n\n");
  if (response.headers.get("Content-Type").includes("json")) return append(JSON.stringify(await response.json(), null, 2));
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part; !(part = await reader.read()).done; ) append(part.value);
}

async function showUsage() {
  if (!usage) return;
  const asked = (usage.asked = {});
  const response = await request(usage);
  const bars = response.ok ? (await response.text()).trim() : "";
  if (usage.asked === asked) usage.innerHTML = bars || "<p>This caller has no such budget.</p>";
}

// Resolves to whether there is any point in sending another. `batch` keeps a refusal on show among parallel answers.
async function send(stop, batch = {}) {
  try {
    const response = await request(stop);
    const refused = response.status === 429 || response.headers.has("Retry-After");
    const kind = refused ? "refused" : response.ok ? "allowed" : "failed";
    const trail = stop.querySelector(".trail");
    trail.append(Object.assign(document.createElement("i"), { className: kind }));
    if (trail.children.length > TRAIL) trail.firstChild.remove();
    if (batch.refused) {
      await response.text();
    } else {
      batch.refused = refused;
      show(stop, response, kind);
      await describe(response);
      await showUsage();
    }
    return !refused && response.headers.has("X-RateLimit-Limit");
  } catch (error) {
    panel.textContent = `No answer. Is the demo still running?\n\n${error}`;
    return false;
  }
}

async function drain(stop, button) {
  if (stop.dataset.together) {
    const batch = {};
    return Promise.all(Array.from({ length: stop.dataset.together }, () => send(stop, batch)));
  }
  if (stop.run) return (stop.run.stopped = true);
  const run = (stop.run = { stopped: false });
  button.textContent = "Stop";
  for (let sent = 0; sent < MOST_IN_A_DRAIN && !run.stopped && (await send(stop)); sent++) {
    if (sent < TRAIL) await new Promise((resume) => setTimeout(resume, 90)); // Slow enough to watch.
  }
  button.textContent = "Drain";
  stop.run = null;
}

showUsage();
caller.addEventListener("change", showUsage);
window.addEventListener("focus", refreshPolicies);
for (const stop of document.querySelectorAll(".stop")) {
  stop.querySelector(".buttons").addEventListener("click", refreshPolicies);
  stop.querySelector(".once").addEventListener("click", () => send(stop));
  stop.querySelector(".drain")?.addEventListener("click", (event) => drain(stop, event.target));
}
