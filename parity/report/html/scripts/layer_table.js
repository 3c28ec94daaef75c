// The table of layers: sort, filter, and group by module.

const FIRST_ROWS = 10;
const MORE_ROWS = 200;
const NATURALLY = new Intl.Collator("en", { numeric: true });
const LAYER_COLUMNS = [
  { field: "at", title: "Layer" },
  { field: "op", title: "Operator", kind: "minor" },
  { field: "module", title: "Module", kind: "minor module" },
  { field: "precision", title: "Ran in", kind: "minor" },
  { field: "accumulated", title: "Accumulated", kind: "figure", figure: true },
  { field: "isolated", title: "Isolated", kind: "figure", figure: true },
  { field: "limit", title: "Limit", kind: "figure minor", figure: true },
  { field: "impact", title: "Impact", kind: "figure", figure: true },
];

/** The block that a layer lies in: its module up to the first number, such as `model.22` or `encoder.layer.3`. */
function blockOf(layer) {
  const place = layer.module ?? layer.name.split("/").filter(Boolean).slice(0, -1).join(".");
  return place.match(/^.*?(?:^|\.)\d+(?=\.|$)/)?.[0] ?? (place.split(".")[0] || "no module");
}

/** Returns the element, `mark`, which shows the chosen layer, and `only`, which keeps the layers at some places. */
function layerTable(layers, link) {
  const shown = LAYER_COLUMNS.filter(({ field }) => layers.some((layer) => layer[field] != null));
  // Until a column is chosen, `layers` keeps the order that it came in: most suspect first.
  const state = { column: null, descending: true, most: FIRST_ROWS, opened: new Set(), chosen: null, only: null, title: "" };
  const restart = () => update({ most: FIRST_ROWS });
  const filter = html("input", { type: "search", placeholder: "Filter by name, operator or module", "aria-label": "Filter layers", oninput: restart });
  const grouped = html("input", { type: "checkbox", onchange: restart });
  const tally = html("output");
  const all = html("button", { class: "link", onclick: () => only(null) }, "Show all layers");
  const more = html("button", { class: "link more", onclick: () => update({ most: state.most + MORE_ROWS }) });
  const headings = shown.map((column) => html("th", { class: column.kind, scope: "col" }, html("button", {
    onclick: () => update({ column, descending: state.column === column ? !state.descending : !!column.figure }),
  }, column.title)));
  const body = html("tbody");
  const element = html("table", {}, html("thead", {}, html("tr", {}, headings)), body);

  function sorted(rows) {
    if (!state.column) return rows;
    const field = state.column.field === "module" && rows[0]?.members ? "name" : state.column.field;
    const sign = state.descending ? -1 : 1;
    return [...rows].sort(({ [field]: a }, { [field]: b }) =>
      (a == null) - (b == null) || sign * (typeof a === "string" ? NATURALLY.compare(a, b) : a - b || 0));
  }

  const cells = (row) => shown.slice(1).map(({ field, kind, figure }) => html("td", { class: kind },
    field === "accumulated" && row.nonfinite ? "not finite" : figure ? percent(row[field]) : row[field] ?? (row.members ? "" : "–")));
  const layerRow = (layer) => html("tr", { "data-at": layer.at }, html("td", {}, link(layer), layerTag(layer)), cells(layer));

  function groupRow(group) {
    const toggle = () => {
      if (!state.opened.delete(group.name)) state.opened.add(group.name);
      update({ most: state.most + (state.opened.has(group.name) ? Math.min(group.members.length, MORE_ROWS) : 0) });
      [...body.querySelectorAll(".group button")].find((button) => button.textContent === group.name).focus();
    };
    const button = html("button", { "aria-expanded": state.opened.has(group.name), onclick: toggle }, group.name);
    const size = html("span", { class: "dim" }, ` (${count(group.members.length)})`);
    return html("tr", { class: "group" }, html("td", {}, button, size, layerTag(group)), cells(group));
  }

  /** A group has its members' largest errors and their summed impact. */
  function groups(rows) {
    const blocks = new Map();
    for (const layer of rows) {
      const name = blockOf(layer);
      (blocks.get(name) ?? blocks.set(name, []).get(name)).push(layer);
    }
    return [...blocks].map(([name, members]) => {
      const over = (field, join) => {
        const known = members.map((layer) => layer[field]).filter((value) => value != null);
        return known.length ? join(known) : null;
      };
      return {
        name, members, at: over("at", smallest),
        accumulated: over("accumulated", largest), isolated: over("isolated", largest),
        impact: over("impact", (values) => values.reduce((sum, value) => sum + value)),
        culprit: members.some((layer) => layer.culprit), wrong: members.some((layer) => layer.wrong),
      };
    });
  }

  function update(changes) {
    Object.assign(state, changes);
    const words = filter.value.toLowerCase().split(/\s+/);
    const found = sorted(layers.filter((layer) => {
      const text = [layer.name, layer.op, layer.module, layer.precision].join(" ").toLowerCase();
      return (!state.only || state.only.has(layer.at)) && words.every((word) => text.includes(word));
    }));
    const rows = grouped.checked
      ? sorted(groups(found)).flatMap((group) => [group, ...(state.opened.has(group.name) ? group.members : [])])
      : found;
    fill(body, rows.slice(0, state.most).map((row) => (row.members ? groupRow(row) : layerRow(row))));
    element.className = grouped.checked ? "layers grouped" : "layers";
    headings.forEach((heading, i) => {
      if (shown[i] === state.column) heading.setAttribute("aria-sort", state.descending ? "descending" : "ascending");
      else heading.removeAttribute("aria-sort");
    });
    const part = found.length < layers.length ? `${count(found.length)} of ` : "";
    fill(tally, `${part}${count(layers.length)} layers${state.only ? `: those of ${state.title}` : ""}${state.column ? "" : ", most suspect first"}`);
    all.hidden = !state.only;
    more.hidden = rows.length <= state.most;
    fill(more, `Show ${count(Math.min(MORE_ROWS, rows.length - state.most))} more`);
    mark(state.chosen);
  }

  function mark(layer) {
    state.chosen = layer;
    for (const row of body.rows) row.setAttribute("aria-current", row.dataset.at === String(layer?.at));
  }

  function only(places, title) {
    if (places || state.only) update({ only: places && new Set(places), title, most: places ? MORE_ROWS : FIRST_ROWS });
    return controls;
  }

  update({});
  const controls = html("div", { class: "controls", tabindex: -1 }, filter, html("label", {}, grouped, " Group by module"), tally, all);
  return { element: [controls, html("div", { class: "wide" }, element), more], mark, only };
}
