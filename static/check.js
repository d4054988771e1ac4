// The check page: keeps a draft, inserts the example manifest, submits on Ctrl+Enter, and selects an error's line.
const form = document.getElementById("check");
const { manifest, namespace, example: exampleButton } = form.elements;
const result = document.getElementById("outcome");
const userName = document.querySelector(".account span").title;
const DRAFT_KEY = "check-draft";
let isEditedSinceRequest = false;

// Pages are not cached, so the draft is kept in sessionStorage. It ends with the tab or on sign-out.
function saveDraft() {
  try {
    sessionStorage.setItem(DRAFT_KEY, JSON.stringify({ userName, manifest: manifest.value, namespace: namespace.value }));
  } catch {
    sessionStorage.removeItem(DRAFT_KEY); // the manifest exceeds the storage quota
  }
}

function restoreDraft() {
  const draft = JSON.parse(sessionStorage.getItem(DRAFT_KEY));
  if (draft?.userName !== userName) return sessionStorage.removeItem(DRAFT_KEY);
  manifest.value = draft.manifest;
  namespace.value = draft.namespace;
  exampleButton?.toggleAttribute("hidden", manifest.value !== "");
}

form.addEventListener("input", () => {
  isEditedSinceRequest = true;
  if (result.dataset.hasAnswer) result.hidden = true;
  saveDraft();
});
form.addEventListener("htmx:before:request", () => (isEditedSinceRequest = false));

exampleButton?.addEventListener("click", () => {
  manifest.value = exampleButton.value;
  saveDraft();
  form.requestSubmit();
});
manifest.addEventListener("input", () => exampleButton?.toggleAttribute("hidden", manifest.value !== ""));

form.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
  if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
});

function selectLine(lineNumber) {
  const lines = manifest.value.split("\n", lineNumber);
  const endOffset = lines.join("\n").length;
  manifest.focus();
  manifest.setSelectionRange(endOffset - lines.at(-1).length, endOffset);
  // A selection does not scroll by itself. Lines do not wrap, so each has the same height.
  const lineHeight = parseFloat(getComputedStyle(manifest).lineHeight);
  manifest.scrollTop = lineNumber * lineHeight - manifest.clientHeight / 2;
}

form.addEventListener("htmx:finally:request", ({ detail: { ctx } }) => {
  if (ctx.hx?.redirect) return; // to the page of a new replay
  const isSuccessful = ctx.status === "swapped" && ctx.response.status < 400;
  document.getElementById("failed").hidden = isSuccessful;
  const errorLineNumber = result.querySelector("[data-line]")?.dataset.line;
  // An answer holds only for the input that was sent. A parse error stays visible while it is being corrected.
  result.dataset.hasAnswer = errorLineNumber ? "" : "true";
  result.hidden = !isSuccessful || isEditedSinceRequest;
  if (result.hidden && isSuccessful) return;
  if (isSuccessful && errorLineNumber) selectLine(errorLineNumber);
  // On a narrow viewport the result is below the form.
  const resultColumn = result.parentElement;
  if (resultColumn.getBoundingClientRect().top > innerHeight * 0.8) resultColumn.scrollIntoView();
});

restoreDraft();
