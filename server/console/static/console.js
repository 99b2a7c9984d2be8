// Every page works without this file. It adds live updates, keyboard shortcuts and theme switching.

const REFRESH_INTERVAL_MS = 3000;
const REQUEST_TIMEOUT_MS = 10_000;
const TOAST_DURATION_MS = 5000;
const root = document.documentElement;
const queryAll = (selector, scope = document) => [...scope.querySelectorAll(selector)];

if (localStorage.theme) root.dataset.theme = localStorage.theme;

function toggleTheme() {
  const isDark = (root.dataset.theme ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

// Live updates: fetch the page again, and replace each [data-live] region that has changed.

let latestRequestId = 0;

function isInUse(region) {
  const selection = getSelection();
  // Rows must not move while the pointer is over a verdict button, and a click must end on the element it began on.
  const activeElement = region.querySelector("tr button:hover, :active, input:focus, :popover-open");
  return activeElement || (!selection.isCollapsed && region.contains(selection.anchorNode));
}

function replaceRegion(region, newRegion) {
  const focused = region.contains(document.activeElement) ? document.activeElement : null;
  const row = focused?.closest("[data-row]");
  const rowIndex = queryAll("[data-row]", region).indexOf(row);
  const findEquivalent = (element) => queryAll("a, button", newRegion).find((other) => other.isEqualNode(element));
  const textInputs = queryAll("input[type=text][id]", region);
  region.replaceWith(newRegion);
  for (const input of textInputs) document.getElementById(input.id)?.replaceWith(input);
  if (!focused) return;
  const rows = queryAll("[data-row]", newRegion);
  const sameRow = row && (document.getElementById(row.id) ?? rows[Math.min(rowIndex, rows.length - 1)]);
  (row ? sameRow?.querySelector("a") : findEquivalent(focused))?.focus({ preventScroll: true });
}

async function loadPage(url, options) {
  const requestId = ++latestRequestId;
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(REQUEST_TIMEOUT_MS) }).catch(() => null);
  const text = await response?.text().catch(() => null);
  if (response && new URL(response.url).pathname === "/login") return location.reload();
  if (!options) root.toggleAttribute("data-stale", !(response?.ok && text));
  if (!text) return "The SOC does not answer. Nothing was changed, unless the page says so when it is back.";
  const page = new DOMParser().parseFromString(text, "text/html");
  if (!response.ok) return page.querySelector("[role=alert]")?.textContent ?? response.statusText;
  if (requestId !== latestRequestId && !options) return;
  document.title = page.title;
  for (const region of queryAll("[data-live]")) {
    const newRegion = page.getElementById(region.id);
    if (newRegion && !newRegion.isEqualNode(region) && (options || !isInUse(region))) replaceRegion(region, newRegion);
  }
}

async function refreshPage() {
  if (!document.hidden) await loadPage(document.body.dataset.refresh);
  setTimeout(refreshPage, REFRESH_INTERVAL_MS);
}

function showToast(message) {
  const toast = document.getElementById("toast");
  toast.textContent = message;
  clearTimeout(toast.timer);
  toast.timer = setTimeout(() => (toast.textContent = ""), TOAST_DURATION_MS);
}

addEventListener("DOMContentLoaded", () => document.body.dataset.refresh && setTimeout(refreshPage, REFRESH_INTERVAL_MS));

addEventListener("submit", async (event) => {
  const { target: form, submitter } = event;
  if (!submitter?.dataset.successMessage) return;
  event.preventDefault();
  const body = new URLSearchParams(new FormData(form, submitter));
  const errorMessage = await loadPage(form.getAttribute("action"), { method: "POST", body });
  if (!errorMessage) for (const input of queryAll("input[type=text]")) input.value = "";
  showToast(errorMessage ?? submitter.dataset.successMessage);
});

// Submit a filter that the pointer changes. Arrow keys fire `change` at every option, so they need the Search button.
let isUsingPointer = false;
addEventListener("pointerdown", () => (isUsingPointer = true));
addEventListener("keydown", () => (isUsingPointer = false));
addEventListener("change", ({ target }) => isUsingPointer && target.matches(".filters select") && target.form.requestSubmit());

addEventListener("click", ({ target }) => {
  if (target.closest("#theme")) toggleTheme();
  else if (!target.closest("a, button, [popover]") && getSelection().isCollapsed)
    target.closest("[data-row]")?.querySelector("a").click();
});

// Keyboard shortcuts: j and k move between rows. Any other key activates the element with that data-key.

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("input, select, textarea")) return key === "Escape" && target.blur();
  const row = target.closest("[data-row]");
  if (key === "j" || key === "k") {
    const rows = queryAll("[data-row]");
    return rows[row ? rows.indexOf(row) + (key === "j" ? 1 : -1) : 0]?.querySelector("a").focus();
  }
  const candidates = queryAll("[data-key]").filter((candidate) => [null, row].includes(candidate.closest("[data-row]")));
  const element = candidates.find((candidate) => candidate.dataset.key === key);
  if (!element || event.repeat) return;
  event.preventDefault();
  element.matches("input") ? (element.focus(), element.select()) : element.click();
});
