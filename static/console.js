// Copies an action form's fields to the query string, so that a reload or a shared link has the edited values.
const fields = document.querySelector("#action-fields");

fields?.addEventListener("input", () => {
  const entries = [...fields.querySelectorAll("[name]")].map(({ name, value }) => [name, value]);
  // An empty first_cause selects the group form.
  const query = new URLSearchParams(entries.filter(([name, value]) => value || name === "first_cause"));
  history.replaceState(null, "", location.pathname + (query.size ? `?${query}` : ""));
});
