// What a page gains with a script: it updates in place, keeps a form that is refused, and copies.
"use strict";

const POLL_MS = 1000;
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const parse = async (reply) => new DOMParser().parseFromString(await reply.text(), "text/html");
const showAway = (away) => (document.getElementById("away").hidden = !away);

function enhance(root) {
  for (const time of all("time", root)) {
    const style = { dateStyle: "medium", timeStyle: "short" };
    time.textContent = new Date(time.dateTime).toLocaleString(undefined, style);
  }
  for (const code of all(".code", root)) {
    code.insertAdjacentHTML("afterbegin", '<button type="button" class="copy">Copy</button>');
  }
  for (const part of all(".scripted", root)) part.hidden = false;
}

// Makes a node like another, but keeps the nodes that both have, and so the keyboard's focus.
function morph(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === node.getAttribute(name)) continue;
    value === null ? node.removeAttribute(name) : node.setAttribute(name, value);
  }
  let at = node.firstChild;
  const dropUntil = (end) => {
    while (at !== end) {
      const stale = at;
      at = at.nextSibling;
      stale.remove();
    }
  };
  for (const child of [...fresh.childNodes]) {
    let match = at;
    if (child.id) while (match && match.id !== child.id) match = match.nextSibling;
    else if (match && (match.id || match.nodeName !== child.nodeName)) match = null;
    if (match) {
      dropUntil(match);
      at = match.nextSibling;
      morph(match, child);
    } else node.insertBefore(child, at);
  }
  dropUntil(null);
}

async function follow() {
  for (let live; (live = document.querySelector("[data-live]")); ) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    try {
      const reply = await fetch(location.href);
      const isAway = reply.status >= 500 || reply.status === 429;
      showAway(isAway);
      if (isAway) continue;
      const fresh = (await parse(reply)).getElementById(live.id);
      if (reply.redirected || !reply.ok || !fresh) return location.reload();
      enhance(fresh);
      morph(live, fresh);
    } catch {
      showAway(true);
    }
  }
}

// A browser forgets the chosen files on a new page, so a refusal is shown on this one.
async function ask(event) {
  event.preventDefault();
  const form = event.target;
  const problem = document.getElementById("problem");
  if (form.ariaBusy === "true") return;
  form.ariaBusy = "true";
  problem.hidden = true;
  try {
    const body = new FormData(form, event.submitter);
    const reply = await fetch(form.action, { method: "POST", body });
    if (reply.redirected) return location.assign(reply.url);
    problem.replaceChildren(...(await parse(reply)).querySelector("[role=alert]").childNodes);
  } catch {
    problem.textContent = "The service does not answer. What you entered is kept, so try again.";
  } finally {
    form.ariaBusy = null;
  }
  problem.hidden = false;
  problem.focus();
}

async function tryRoute(event) {
  event.preventDefault();
  const form = event.target;
  const output = form.querySelector("pre");
  const query = new URLSearchParams();
  let path = form.dataset.path;
  for (const input of all("input[data-in]", form)) {
    if (input.dataset.in === "path") path = path.replace(`{${input.name}}`, encodeURIComponent(input.value));
    else if (input.value) query.append(input.name, input.value);
  }
  const body = form.elements.file?.files[0] ?? form.elements.body?.value;
  output.hidden = false;
  output.textContent = "…";
  try {
    const reply = await fetch(`${path}?${query}`, { method: form.dataset.method, body });
    let text = await reply.text();
    if (text && reply.headers.get("content-type")?.includes("json")) text = JSON.stringify(JSON.parse(text), null, 1);
    output.textContent = `${reply.status} ${reply.statusText}\n${text.slice(0, 20000)}`;
  } catch (error) {
    output.textContent = error;
  }
}

async function copy(button) {
  getSelection().selectAllChildren(button.nextElementSibling);
  // Browsers have no `clipboard` on a page that came by plain HTTP from another host.
  if (navigator.clipboard) await navigator.clipboard.writeText(button.nextElementSibling.textContent);
  else document.execCommand("copy");
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = "Copy"), 2 * POLL_MS);
}

function countTicks() {
  const ticks = all("[name=plan]:checked").length;
  for (const button of all("#compare button")) button.disabled = ticks !== 2;
}

document.addEventListener("submit", (event) => {
  if (event.target.id === "ask") ask(event);
  if (event.target.dataset.path) tryRoute(event);
});
document.addEventListener("click", ({ target }) => {
  if (target.matches(".copy")) copy(target);
  if (target.dataset.devices) target.form.elements.devices.value = target.dataset.devices;
});
document.addEventListener("change", countTicks);
addEventListener("pageshow", countTicks);
enhance(document);
follow();
