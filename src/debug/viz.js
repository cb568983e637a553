"use strict";
// Names reach the page only through textContent. Only one kernel's steps and one step's nodes are ever in the DOM.
addEventListener("DOMContentLoaded", () => {
  const MOST_DRAWN = 150, ROW = 44, GAP = 36;
  const byId = (id) => document.getElementById(id);
  const { title, error, nodes, sections } = JSON.parse(byId("data").textContent);
  const sourcesOf = (node) => nodes[node][2];

  const kernels = new Map();
  for (const section of sections) {
    if (!kernels.has(section.kernel)) kernels.set(section.kernel, []);
    kernels.get(section.kernel).push(section);
  }
  const names = [...kernels.keys()];
  let steps = [], current = 0;

  function add(parent, tag, attributes = {}, text = "") {
    const namespace = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
    const element = document.createElementNS(namespace, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return parent.appendChild(element);
  }

  // Nearest first. A Set iterates over what is added to it meanwhile.
  function reach(roots, enter = () => true, limit = Infinity) {
    const found = new Set(roots);
    for (const node of found) {
      if (found.size >= limit) break;
      if (enter(node)) sourcesOf(node).forEach((source) => found.add(source));
    }
    return found;
  }

  // Sources stand left of their users, each as near as it can to the mean height of those.
  function layOut(shown) {
    const boxes = new Map([...shown].map((node) => [node, { node, column: 0, users: [] }]));
    const columns = [];
    for (const box of [...boxes.values()].sort((a, b) => b.node - a.node)) {
      (columns[box.column] ??= []).push(box);
      sourcesOf(box.node).forEach((source, position, all) => {
        const below = boxes.get(source);
        if (!below) return;
        below.column = Math.max(below.column, box.column + 1);
        below.users.push([box, (position - (all.length - 1) / 2) * ROW]);
      });
    }
    let right = 0, height = 0;
    for (const column of columns) {
      const width = 16 + 6.7 * Math.max(...column.flatMap(({ node }) => [nodes[node][0].length, nodes[node][1].length]));
      for (const box of column) box.y = box.users.reduce((sum, [user, offset]) => sum + user.y + offset, 0) / (box.users.length || 1);
      let free = 10;
      for (const box of column.sort((a, b) => a.y - b.y)) {
        Object.assign(box, { right, width, y: Math.max(box.y, free) });
        free = box.y + ROW;
      }
      [right, height] = [right + width + GAP, Math.max(height, free)];
    }
    for (const box of boxes.values()) box.x = right - GAP / 2 - box.right - box.width;
    return { boxes, width: right, height };
  }

  function draw(shown, kindOf, opened) {
    const { boxes, width, height } = layOut(shown), pane = byId("drawing");
    const size = byId("fit").checked ? { width: "100%", height: "100%" } : { width, height };
    pane.replaceChildren();
    const svg = add(pane, "svg", { viewBox: `0 0 ${width} ${height}`, ...size }), edges = add(svg, "g");
    for (const box of boxes.values()) box.edges = [];
    for (const box of boxes.values()) {
      const { node, x, y } = box, sources = sourcesOf(node), hidden = sources.filter((source) => !shown.has(source));
      sources.forEach((source, position) => {
        const from = boxes.get(source);
        if (!from) return;
        const [x0, y0, y1] = [from.x + from.width, from.y + 16, y + (32 * (position + 1)) / (sources.length + 1)];
        const edge = add(edges, "path", { d: `M${x0} ${y0}C${x0 + GAP} ${y0} ${x - GAP} ${y1} ${x} ${y1}` });
        [from, box].forEach((end) => end.edges.push(edge));
      });
      const group = add(svg, "g", { class: `${kindOf(node)} ${hidden.length ? "cut" : ""}`, transform: `translate(${x} ${y})` });
      for (const layer of ["", "tint"]) add(group, "rect", { class: layer, width: box.width, height: 32, rx: 4 });
      add(group, "text", { x: box.width / 2, y: nodes[node][1] ? 14 : 20 }, nodes[node][0]);
      add(group, "text", { x: box.width / 2, y: 27, class: "dtype" }, nodes[node][1]);
      group.onmouseenter = group.onmouseleave = ({ type }) => box.edges.forEach((edge) => edge.classList.toggle("lit", type === "mouseenter"));
      if (!hidden.length) continue;
      add(group, "title", {}, "Click to show its sources");
      group.onclick = () => draw(new Set([...shown, ...reach(hidden, () => true, 12)]), kindOf, node);
    }
    const focus = boxes.get(opened);
    pane.scrollTo(focus ? focus.x - pane.clientWidth / 2 : width, focus ? focus.y - pane.clientHeight / 2 : 0);
  }

  function write(lines) {
    byId("text").replaceChildren();
    for (const [kind, line] of lines) add(byId("text"), "div", { class: kind }, { added: "+ ", removed: "− ", "": "  " }[kind] + line);
  }

  function showFiring({ rule, place, nodes: roots, texts }, section) {
    const [before, after] = roots.map((root) => reach([root]));
    const kindOf = (node) => (!after.has(node) ? "removed" : before.has(node) && node !== roots[1] ? "" : "added");
    byId("caption").textContent = `${section.stage}: rule ${rule} (${place})`;
    draw(reach(roots, (node) => kindOf(node) !== "", MOST_DRAWN), kindOf);
    write([["removed", texts[0]], ["added", texts[1]]]);
  }

  function showStage(section, earlier) {
    const known = earlier && section.root !== null ? new Set(earlier.text.split("\n")) : null;
    write(section.text.trimEnd().split("\n").map((line) => [known && !known.has(line) ? "added" : "", line]));
    byId("caption").textContent = `after ${section.stage}`;
    if (section.root === null) return;
    const all = reach([section.root]), shown = reach([section.root], () => true, MOST_DRAWN), old = known && reach([earlier.root]);
    byId("caption").textContent += `: ${all.size} nodes` + (shown.size < all.size ? `, the nearest ${shown.size} drawn; click a dashed one for more` : "");
    draw(shown, (node) => (old && !old.has(node) ? "added" : ""));
  }

  function go(position) {
    if (!steps.length) return;
    steps[current]?.button.removeAttribute("aria-current");
    current = Math.max(0, Math.min(steps.length - 1, position));
    const { button, section, earlier, firing } = steps[current];
    button.setAttribute("aria-current", "step");
    button.scrollIntoView({ block: "nearest" });
    byId("drawing").hidden = !firing && section.root === null;
    if (firing) showFiring(firing, section);
    else showStage(section, earlier);
    history.replaceState(null, "", `#${byId("kernels").selectedIndex}.${current}`);
  }

  function list(position = 0) {
    const list = byId("steps");
    list.replaceChildren();
    steps = [];
    const step = (parts, kind, text) => {
      const number = steps.length, button = add(list, "button", { class: kind }, text);
      button.onclick = () => go(number);
      steps.push({ ...parts, button });
    };
    (kernels.get(names[byId("kernels").selectedIndex]) ?? []).forEach((section, at, all) => {
      for (const firing of section.firings.filter(({ rule }) => rule.includes(byId("filter").value))) step({ section, firing }, "", firing.rule);
      step({ section, earlier: all.slice(0, at).findLast(({ stage, root }) => stage !== section.stage && root !== null) }, "stage", `after ${section.stage}`);
    });
    go(position);
  }

  document.title = byId("title").textContent = title;
  Object.assign(byId("error"), { hidden: !error, textContent: error });
  for (const [name, all] of kernels) add(byId("kernels"), "option", {}, `${name} (${all[0].stage} to ${all.at(-1).stage})`);
  byId("kernels").onchange = byId("filter").oninput = () => list();
  byId("fit").onchange = () => go(current);
  byId("back").onclick = () => go(current - 1);
  byId("next").onclick = () => go(current + 1);
  addEventListener("keydown", ({ key, target }) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (move && !target.matches("select, [type=search]")) go(current + move);
  });
  const [kernel, position] = location.hash.slice(1).split(".").map((part) => parseInt(part) || 0);
  byId("kernels").selectedIndex = Math.min(kernel, names.length - 1);
  list(position);
});
