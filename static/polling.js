// Client side of live page updates. kueueui/web/polling.py is the server side, and describes the protocol.
const REQUEST_TIMEOUT_MS = 10_000;
const MAX_POLL_DELAY_MS = 10_000;
const INPUT_DEBOUNCE_MS = 250;
const JUST_NOW_SECONDS = 10;
const DURATION_UNITS = [["d", 86400], ["h", 3600], ["min", 60]];

const dataAge = document.getElementById("data-age");
const isClockFrozen = "clockFrozen" in dataAge.dataset; // the data comes from a file
const pollIntervalMs = Number(dataAge.dataset.every ?? 0) * 1000; // 0 on a page that does not poll

let serverClock = { now: Number(dataAge.dataset.now), receivedAt: Date.now() };
let validators = { "Live-Stamp": dataAge.dataset.stamp, "Live-Digest": "" };
let requestedQuery = location.search;
let failureCount = 0;
let pollTimer;
let pollController;

// Must match kueueui.formatting.format_duration.
function formatDuration(seconds) {
  const [unit, unitSeconds] = DURATION_UNITS.find(([, unitSeconds]) => seconds >= unitSeconds) ?? ["s", 1];
  const maximumFractionDigits = unitSeconds > 60 && seconds < 10 * unitSeconds ? 1 : 0;
  return `${(seconds / unitSeconds).toLocaleString("en", { maximumFractionDigits })} ${unit}`;
}

const TIME_FORMATTERS = {
  elapsed: (age) => formatDuration(Math.max(0, age)),
  future: (age) => (age > -JUST_NOW_SECONDS ? "any moment now" : `in ${formatDuration(-age)}`),
  relative(age) {
    if (Math.abs(age) < JUST_NOW_SECONDS) return "just now";
    return age > 0 ? `${formatDuration(age)} ago` : `in ${formatDuration(-age)}`;
  },
};

function updateTimeElements() {
  const now = serverClock.now + (isClockFrozen ? 0 : (Date.now() - serverClock.receivedAt) / 1000);
  for (const element of document.querySelectorAll("time[data-format]")) {
    const age = now - Date.parse(element.dateTime) / 1000;
    const text = TIME_FORMATTERS[element.dataset.format](age);
    if (element.textContent !== text) element.textContent = text;
  }
}

function updateDataAge(asOf) {
  let element = dataAge.querySelector("time");
  if (!element) {
    element = document.createElement("time");
    element.dataset.format = "relative";
    dataAge.firstElementChild.replaceChildren("Updated ", element);
  }
  element.dateTime = asOf;
}

// Shows the banner with the id `bannerId`, if any, and hides the others.
function showBanner(bannerId) {
  for (const banner of document.querySelectorAll(".alerts .banner")) banner.hidden = banner.id !== bannerId;
}

// A morph must not modify the attributes that the user or a script controls.
htmx.config.morphIgnore.push("open", "data-copied", "autofocus");
htmx.registerExtension("preserve-input", {
  // The server echoes the value that was sent, which would overwrite whatever has been typed since.
  htmx_before_morph_attr: (element, { attrName }) => !(attrName === "value" && element.matches("input:not([type=hidden])")),
});

function morphLiveRegion(html) {
  // htmx focuses an autofocus element after every swap, not only on page load.
  for (const element of document.querySelectorAll("#live [autofocus]")) element.autofocus = false;
  const { activeElement } = document;
  const selection = getSelection();
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = selection;
  const selectedText = selection.toString();

  // The DOM is updated before htmx.swap() returns its promise.
  htmx.swap({ text: html, sourceElement: dataAge, target: "#live", select: "#live", swap: "outerMorph" });

  // htmx reorders rows by moving them. That clears the selection, and the focus in browsers without moveBefore().
  if (document.activeElement !== activeElement) activeElement.focus({ preventScroll: true });
  const isValidPosition = (node, offset) => node.isConnected && offset <= (node.length ?? node.childNodes.length);
  if (isCollapsed || selection.toString() === selectedText) return;
  if (isValidPosition(anchorNode, anchorOffset) && isValidPosition(focusNode, focusOffset)) {
    selection.setBaseAndExtent(anchorNode, anchorOffset, focusNode, focusOffset);
  }
}

// Returns the status, headers and body of the current URL, or null after a network error, timeout or abort.
async function fetchPage(signal) {
  try {
    const response = await fetch(location.href, {
      // With HX-Request, an expired session gets a 401 instead of a redirect to the sign-in page.
      headers: { ...validators, "HX-Request": "true" },
      signal: AbortSignal.any([signal, AbortSignal.timeout(REQUEST_TIMEOUT_MS)]),
    });
    return { status: response.status, headers: response.headers, body: await response.text() };
  } catch {
    return null;
  }
}

function applyUpdate({ status, headers, body }) {
  if (status !== 204) morphLiveRegion(body);
  validators = { "Live-Stamp": headers.get("Live-Stamp"), "Live-Digest": headers.get("Live-Digest") ?? "" };
  serverClock = { now: Number(headers.get("Live-Now")), receivedAt: Date.now() };
  if (headers.get("Live-As-Of") && !isClockFrozen) updateDataAge(headers.get("Live-As-Of"));
  updateTimeElements();
}

async function pollServer() {
  clearTimeout(pollTimer);
  if (!pollIntervalMs || document.hidden) return;
  pollController?.abort();
  pollController = new AbortController();
  const { signal } = pollController;
  requestedQuery = location.search;
  const response = await fetchPage(signal);
  if (signal.aborted) return; // superseded by a newer poll, which is not a failure

  if (response?.status === 401) {
    document.querySelector("#signed-out a").search = new URLSearchParams({ next: location.pathname + location.search });
    showBanner("signed-out");
    failureCount += 1;
  } else if (response?.headers.get("Live-Stamp")) {
    // The header is required so that a proxy's error page never replaces the content.
    applyUpdate(response);
    showBanner(null);
    failureCount = 0;
  } else if (response?.status === 403 || response?.status === 404) {
    return location.reload();
  } else if (++failureCount > 1) {
    showBanner("disconnected");
  }
  pollTimer = setTimeout(pollServer, Math.min(pollIntervalMs * (1 + failureCount), MAX_POLL_DELAY_MS));
}

// Copies the fields of a form[data-live] to the query string, and polls for the matching content.
function syncFormToUrl(form, historyMethod) {
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value.trim()));
  const url = location.pathname + (query.size ? `?${query}` : "");
  if (url === location.pathname + location.search) return;
  history[historyMethod](null, "", url);
  pollServer();
}

let debounceTimer;
let lastEditedInput;
document.addEventListener("input", ({ target }) => {
  if (!target.form?.hasAttribute("data-live")) return;
  const isSelect = target.matches("select");
  clearTimeout(debounceTimer);
  debounceTimer = setTimeout(() => {
    // Consecutive edits of one text input share one history entry.
    syncFormToUrl(target.form, lastEditedInput === target ? "replaceState" : "pushState");
    lastEditedInput = isSelect ? null : target;
  }, isSelect ? 0 : INPUT_DEBOUNCE_MS);
});

// A link's query string lags behind the form by the debounce and one poll, so it takes the current values when clicked.
for (const eventType of ["click", "auxclick", "contextmenu"]) {
  document.addEventListener(eventType, ({ target }) => {
    const link = target.closest("[data-filter-form] a");
    if (!link) return;
    const form = document.getElementById(link.closest("[data-filter-form]").dataset.filterForm);
    const query = new URLSearchParams(link.search);
    for (const { name, value } of form.querySelectorAll("[name]:not([type=hidden])")) {
      if (value.trim()) query.set(name, value);
      else query.delete(name);
    }
    link.search = query;
  });
}

addEventListener("popstate", () => {
  if (requestedQuery !== location.search) location.reload();
});
document.addEventListener("visibilitychange", pollServer);
setInterval(() => {
  if (!document.hidden) updateTimeElements();
}, 1000);
pollTimer = setTimeout(pollServer, pollIntervalMs);
