// Discards the page when its user signs out or another user signs in, in any tab.
// The identity cookie holds a hash of the user's name. It is not a credential, and it outlasts an expired session.
const CHECK_INTERVAL_MS = 500;
const { identityCookie } = document.querySelector("script[data-identity-cookie]").dataset;

function readIdentity() {
  return document.cookie.split("; ").find((cookie) => cookie.startsWith(`${identityCookie}=`));
}

const pageIdentity = readIdentity();

function discardPageIfIdentityChanged(event) {
  if (readIdentity() === pageIdentity) return;
  event?.preventDefault();
  document.body?.replaceChildren();
  sessionStorage.clear();
  clearInterval(checkTimer);
  // location.reload() would resubmit the form that produced this page, and a fragment would prevent the request.
  location.replace(location.pathname + location.search);
}

const checkTimer = setInterval(discardPageIfIdentityChanged, CHECK_INTERVAL_MS);
addEventListener("pageshow", discardPageIfIdentityChanged); // also fires on a restore from the back/forward cache
document.addEventListener("visibilitychange", () => document.hidden || discardPageIfIdentityChanged());
document.addEventListener("htmx:before:swap", discardPageIfIdentityChanged);
