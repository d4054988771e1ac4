// Runs before the first paint, so that the page never flashes in the wrong theme.
document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";

document.addEventListener("click", (event) => {
  if (!event.target.closest("[data-toggle-theme]")) return;
  const { dataset } = document.documentElement;
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const nextTheme = (dataset.theme || systemTheme) === "dark" ? "light" : "dark";
  dataset.theme = nextTheme === systemTheme ? "" : nextTheme;
  localStorage.setItem("theme", dataset.theme);
});
