// Copy buttons, glossary tooltips, local times on hover, and the "/" shortcut for search.
const COPY_FEEDBACK_MS = 1500;
const tooltip = document.getElementById("tooltip");

async function copyText(sourceElement) {
  const text = sourceElement.textContent.trim();
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // The Clipboard API requires a secure context, so it is undefined over plain HTTP.
  const textarea = Object.assign(document.createElement("textarea"), { value: text, className: "visually-hidden" });
  sourceElement.before(textarea);
  textarea.select();
  document.execCommand("copy");
  textarea.remove();
}

document.addEventListener("click", async ({ target }) => {
  const button = target.closest("[data-copy]");
  if (!button) return;
  await copyText(document.getElementById(button.dataset.copy) ?? button.previousElementSibling);
  button.dataset.copied = "";
  showTooltip(button, "Copied");
  setTimeout(() => {
    delete button.dataset.copied;
    tooltip.hidePopover();
  }, COPY_FEEDBACK_MS);
});

function showTooltip(anchorElement, text) {
  tooltip.textContent = text;
  tooltip.showPopover();
  const anchor = anchorElement.getBoundingClientRect();
  const fitsBelow = anchor.bottom + tooltip.offsetHeight + 14 < innerHeight;
  tooltip.style.left = `${Math.max(8, Math.min(anchor.left, document.body.clientWidth - tooltip.offsetWidth - 8))}px`;
  tooltip.style.top = `${fitsBelow ? anchor.bottom + 6 : anchor.top - tooltip.offsetHeight - 6}px`;
}

for (const eventType of ["mouseover", "focusin"]) {
  document.addEventListener(eventType, ({ target }) => {
    if (target.matches("time[datetime]")) {
      target.title = new Date(target.dateTime).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long" });
    }
    if (target.matches(".term")) showTooltip(target, target.getAttribute("aria-description"));
    else if (target !== tooltip && !target.closest("[data-copied]")) tooltip.hidePopover();
  });
}
addEventListener("wheel", () => tooltip.hidePopover(), { passive: true });

document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") tooltip.hidePopover();
  if (event.key !== "/" || event.target.matches("input, textarea, select") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const searchInput = document.querySelector("input[type=search]");
  if (searchInput) searchInput.focus();
  else location.assign(`${document.querySelector(".brand").href}#search`);
});

// The check page's draft may contain secrets.
document.querySelector(".account").addEventListener("submit", () => sessionStorage.clear());
