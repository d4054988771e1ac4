// Shows a subscriber's messages as browser notifications.
// The browser polls for them. Web Push would make the server call an address that the browser supplies.
const POLL_INTERVAL_MS = 5000;
const inboxUrl = document.getElementById("inbox-link").href;

const getPermission = () => globalThis.Notification?.permission ?? "denied";
const requestPermission = async () => (await globalThis.Notification?.requestPermission()) ?? "denied";

function showNotification({ id, title, body }) {
  new Notification(title, { body, tag: `${inboxUrl}${id}` }).addEventListener("click", () => {
    open(`${inboxUrl}#message-${id}`);
  });
}

// Unlike the polls of a page's content, these continue while the tab is hidden.
async function pollMessages() {
  try {
    if (getPermission() === "granted") {
      const response = await fetch(`${inboxUrl}claim/`, {
        method: "POST",
        body: new FormData(document.querySelector("form.account")), // its CSRF token
        headers: { "HX-Request": "true" },
        signal: AbortSignal.timeout(4 * POLL_INTERVAL_MS),
      });
      if (response.status === 401 || response.status === 403) return; // signed out
      if (response.ok) (await response.json()).messages.forEach(showNotification);
    }
  } catch {
    // The next poll retries, and every message stays in the inbox.
  }
  setTimeout(pollMessages, POLL_INTERVAL_MS);
}

// Navigation would dismiss the browser's prompt, so the form is sent in the background while the prompt is open.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.hasAttribute("data-subscribe") || getPermission() !== "default") return;
  event.preventDefault();
  const permission = requestPermission();
  const request = { method: "POST", body: new FormData(form), redirect: "manual" };
  await fetch(form.action, request).catch(() => null);
  await permission;
  HTMLFormElement.prototype.submit.call(form); // subscribing twice has no effect, and this shows the result or the error
});

document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-allow-notifications]")) return;
  target.textContent = (await requestPermission()) === "granted" ? "Allowed" : "Not allowed by the browser";
});

setTimeout(pollMessages, POLL_INTERVAL_MS);
