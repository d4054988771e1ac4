// Shows a chart's values for the step that is tapped or chosen with the arrow keys. See templates/queues/chart.html.
const KEY_OFFSETS = { ArrowLeft: -1, ArrowRight: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };

const getBoundaries = (plot) => plot.dataset.boundaries.split(",").map(Number);
const formatIso = (timestamp) => new Date(timestamp * 1000).toISOString().replace(".000", "");

function formatInterval(start, end) {
  const hasTime = start % 86400 || end % 86400;
  const options = { dateStyle: "medium", timeStyle: hasTime ? (end - start < 60 ? "medium" : "short") : undefined };
  const format = new Intl.DateTimeFormat("en-GB", { ...options, timeZone: "UTC" });
  return hasTime ? `${format.formatRange(start * 1000, end * 1000)} UTC` : format.formatRange(start * 1000, end * 1000 - 1);
}

function buildLink(text, parameters, anchor) {
  const query = new URLSearchParams({ ...Object.fromEntries(new URLSearchParams(location.search)), ...parameters });
  query.delete("page");
  return Object.assign(document.createElement("a"), { textContent: text, href: `?${query}#${anchor}` });
}

function selectStep(plot, requestedIndex) {
  const boundaries = getBoundaries(plot);
  const index = Math.max(0, Math.min(requestedIndex, boundaries.length - 2));
  const [start, end] = boundaries.slice(index);
  const cursor = plot.querySelector(".cursor");
  cursor.setAttribute("x", index);
  cursor.setAttribute("width", 1);
  const run = [...plot.querySelectorAll("rect:has(title)")].find(
    ({ x, width }) => x.baseVal.value <= index && index < x.baseVal.value + width.baseVal.value,
  );
  const values = run?.textContent.split("\n").slice(1) ?? ["No value"];
  const heading = Object.assign(document.createElement("b"), { textContent: formatInterval(start, end) });
  const links = [buildLink("Zoom in", { from: formatIso(start), to: formatIso(end) }, plot.closest("section").id)];
  if ("moments" in plot.dataset) links.unshift(buildLink("List the jobs then", { at: formatIso((start + end) / 2) }, "moment"));
  const lines = values.map((textContent) => Object.assign(document.createElement("span"), { textContent }));
  const linkRow = Object.assign(document.createElement("span"), { className: "row" });
  linkRow.append(...links);
  plot.closest(".chart").querySelector(".readout").replaceChildren(heading, ...lines, linkRow);
}

document.addEventListener("click", ({ target, clientX }) => {
  const plot = target.closest("[data-boundaries]");
  if (!plot) return;
  const { left, width } = plot.getBoundingClientRect();
  selectStep(plot, Math.floor(((clientX - left) / width) * (getBoundaries(plot).length - 1)));
});

document.addEventListener("keydown", (event) => {
  const plot = event.target.closest("[data-boundaries]");
  if (!plot || !(event.key in KEY_OFFSETS) || event.altKey || event.metaKey) return;
  event.preventDefault();
  const { x, width } = plot.querySelector(".cursor");
  const index = width.baseVal.value ? x.baseVal.value : getBoundaries(plot).length - 1;
  selectStep(plot, index + KEY_OFFSETS[event.key]);
});
