"use strict";
// Names reach the page only through textContent. Only one kernel's steps and one step's nodes are ever in the DOM.
addEventListener("DOMContentLoaded", () => {
  const MOST_DRAWN = 150, MOST_LISTED = 500, ROW = 44, GAP = 36;
  const byId = (id) => document.getElementById(id);
  const { title, error, nodes, kernels } = JSON.parse(byId("data").textContent);
  const sourcesOf = (node) => nodes[node][2];

  // A step is a firing, or the end of a stage.
  kernels.forEach((kernel, number) => {
    kernel.steps = kernel.sections.flatMap((section, at) => [
      ...section.firings.map((firing) => ({ section, firing })),
      { section, earlier: kernel.sections.slice(0, at).findLast(({ root }) => root !== null) },
    ]);
    kernel.steps.forEach((step, position) => Object.assign(step, { kernel: number, position }));
  });
  let current = null, listed = [];

  function add(parent, tag, attributes = {}, text = "") {
    const namespace = tag === "svg" ? "http://www.w3.org/2000/svg" : parent.namespaceURI;
    const element = document.createElementNS(namespace, tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.textContent = text;
    return parent.appendChild(element);
  }

  // The drawing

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

  function fit() {
    const svg = byId("drawing").firstChild;
    if (!svg) return;
    for (const side of ["width", "height"]) svg.setAttribute(side, byId("fit").checked ? "100%" : svg.viewBox.baseVal[side]);
  }

  function drawEdges(parent, boxes) {
    for (const box of boxes.values()) box.edges = [];
    for (const box of boxes.values()) {
      sourcesOf(box.node).forEach((source, position, all) => {
        const from = boxes.get(source);
        if (!from) return;
        const [x0, y0, y1] = [from.x + from.width, from.y + 16, box.y + (32 * (position + 1)) / (all.length + 1)];
        const edge = add(parent, "path", { d: `M${x0} ${y0}C${x0 + GAP} ${y0} ${box.x - GAP} ${y1} ${box.x} ${y1}` });
        [from, box].forEach((end) => end.edges.push(edge));
      });
    }
  }

  function draw(shown, kindOf, opened) {
    const { boxes, width, height } = layOut(shown), pane = byId("drawing");
    pane.replaceChildren();
    const svg = add(pane, "svg", { viewBox: `0 0 ${width} ${height}` });
    drawEdges(add(svg, "g"), boxes);
    for (const { node, x, y, width, edges } of boxes.values()) {
      const hidden = sourcesOf(node).filter((source) => !shown.has(source)), [label, dtype] = nodes[node];
      const group = add(svg, "g", { class: `${kindOf(node)} ${hidden.length ? "cut" : ""}`, transform: `translate(${x} ${y})` });
      for (const layer of ["", "tint"]) add(group, "rect", { class: layer, width, height: 32, rx: 4 });
      add(group, "text", { x: width / 2, y: dtype ? 14 : 20 }, label);
      add(group, "text", { x: width / 2, y: 27, class: "dtype" }, dtype);
      group.onmouseenter = group.onmouseleave = ({ type }) => edges.forEach((edge) => edge.classList.toggle("lit", type === "mouseenter"));
      if (hidden.length || node === opened) group.setAttribute("tabindex", 0);
      if (node === opened) group.focus({ preventScroll: true });
      if (!hidden.length) continue;
      add(group, "title", {}, "Show its sources");
      group.setAttribute("role", "button");
      group.onclick = () => draw(new Set([...shown, ...reach(hidden, () => true, 12)]), kindOf, node);
      group.onkeydown = ({ key }) => ["Enter", " "].includes(key) && group.onclick();
    }
    fit();
    const focus = boxes.get(opened);
    pane.scrollTo(focus ? focus.x - pane.clientWidth / 2 : width, focus ? focus.y - pane.clientHeight / 2 : 0);
  }

  // Draws two graphs as one, and returns how many nodes that has and shows.
  function drawChange(oldRoot, newRoot, enter) {
    const [before, after] = [oldRoot, newRoot].map((root) => reach([root]));
    const kindOf = (node) => (!after.has(node) ? "removed" : before.has(node) && (node !== newRoot || node === oldRoot) ? "" : "added");
    const shown = reach([newRoot, oldRoot], (node) => enter(kindOf(node)), MOST_DRAWN);
    draw(shown, kindOf);
    return { all: after.size, isCut: [...after].some((node) => !shown.has(node)) };
  }

  // The text

  function write(lines) {
    byId("text").replaceChildren();
    for (const [kind, line] of lines) add(byId("text"), "div", { class: kind }, { added: "+ ", removed: "− ", "": "  " }[kind] + line);
    byId("text").scrollTo(0, 0);
  }

  // The new lines, each after the removed ones that stood above it.
  function difference(oldText, newText) {
    const [before, after] = [oldText, newText].map((text) => text.trimEnd().split("\n"));
    const [places, kept] = [new Map(before.map((line, at) => [line, at]).reverse()), new Set(after)];
    let next = 0;
    const removedUpTo = (end) => before.slice(next, (next = Math.max(next, end))).filter((line) => !kept.has(line)).map((line) => ["removed", line]);
    const lines = after.flatMap((line) => (places.has(line) ? [...removedUpTo(places.get(line)), ["", line]] : [["added", line]]));
    return [...lines, ...removedUpTo(before.length)];
  }

  // Every node of a firing on a line of its own.
  function writeWhole(roots) {
    const [before, after] = roots.map((root) => reach([root]));
    write([...reach(roots)].sort((a, b) => a - b).map((node) => {
      const [label, dtype, sources] = nodes[node], operands = sources.length ? `(${sources.map((source) => `n${source}`).join(", ")})` : "";
      return [!after.has(node) ? "removed" : before.has(node) ? "" : "added", `n${node}${dtype && `: ${dtype}`} = ${label}${operands}`];
    }));
  }

  // Steps

  function showFiring({ firing: { rule, place, nodes: roots, texts }, section }) {
    byId("caption").textContent = `${section.stage}: rule ${rule} (${place})`;
    drawChange(...roots, (kind) => kind !== "");
    write([["removed", texts[0]], ["added", texts[1]]]);
    if (texts.some((text) => text.includes("…"))) add(byId("links"), "button", {}, "Whole text").onclick = () => writeWhole(roots);
  }

  function showStage({ section, earlier = section }) {
    byId("caption").textContent = `after ${section.stage}`;
    write(difference(section.root === null ? section.text : earlier.text, section.text));
    if (section.root === null) return;
    const { all, isCut } = drawChange(earlier.root, section.root, () => true);
    byId("caption").textContent += `: ${all} nodes${isCut ? ", the nearest drawn; open a dashed one for more" : ""}`;
  }

  function list() {
    const sought = byId("filter").value;
    const matches = sought ? kernels.flatMap(({ steps }) => steps.filter(({ firing }) => firing?.rule.includes(sought))) : null;
    byId("count").textContent = matches ? `${matches.length} firings in ${new Set(matches.map(({ kernel }) => kernel)).size} kernels` : "";
    listed = matches ?? kernels[current.kernel].steps;
    byId("steps").replaceChildren();
    const first = matches ? Math.max(0, listed.indexOf(current) - MOST_LISTED / 2) : 0;
    listed.slice(first, matches ? first + MOST_LISTED : undefined).forEach((step, at, all) => {
      const { section, firing, kernel } = step;
      if (section !== all[at - 1]?.section) add(byId("steps"), "h2", {}, matches ? `${kernels[kernel].name}: ${section.stage}` : section.stage);
      step.button = add(byId("steps"), "button", { class: firing ? "" : "stage" }, firing ? firing.rule : `after ${section.stage}`);
      step.button.onclick = () => go(step);
    });
    current.button?.setAttribute("aria-current", "step");
  }

  function go(step) {
    if (!step) return;
    current?.button?.removeAttribute("aria-current");
    current = step;
    if (!step.button?.isConnected) list();
    step.button?.setAttribute("aria-current", "step");
    step.button?.scrollIntoView({ block: "nearest" });
    byId("kernels").selectedIndex = step.kernel;
    byId("drawing").hidden = !step.firing && step.section.root === null;
    byId("links").replaceChildren();
    (step.firing ? showFiring : showStage)(step);
    const { steps, onward } = kernels[step.kernel];
    for (const next of step === steps.at(-1) ? onward : []) add(byId("links"), "a", { href: `#${next}.0` }, `goes on in ${kernels[next].name}`);
    history.replaceState(null, "", `#${step.kernel}.${step.position}`);
  }

  // To the nearest of some steps in a direction.
  function move(direction, steps = listed) {
    const isAhead = (step) => direction * (step.kernel - current.kernel || step.position - current.position) > 0;
    go(direction > 0 ? steps.find(isAhead) : steps.findLast(isAhead));
  }

  function goToAddress() {
    const [kernel, position = 0] = location.hash.slice(1).split(".").map((part) => Math.max(0, parseInt(part) || 0));
    const { steps } = kernels[Math.min(kernel, kernels.length - 1)];
    go(steps[Math.min(position, steps.length - 1)]);
  }

  document.title = byId("title").textContent = title;
  Object.assign(byId("error"), { hidden: !error, textContent: error });
  if (!kernels.length) return;
  for (const { name, sections } of kernels) add(byId("kernels"), "option", {}, `${name} (${sections[0].stage} to ${sections.at(-1).stage})`);
  byId("kernels").onchange = () => go(kernels[byId("kernels").selectedIndex].steps[0]);
  byId("filter").oninput = list;
  byId("fit").onchange = fit;
  byId("back").onclick = () => move(-1);
  byId("next").onclick = () => move(1);
  byId("fold").onclick = () => byId("fold").setAttribute("aria-expanded", document.body.classList.toggle("unfolded"));
  addEventListener("hashchange", goToAddress);
  addEventListener("keydown", (event) => {
    const direction = { ArrowLeft: -1, ArrowRight: 1, "[": -1, "]": 1 }[event.key];
    if (!direction || event.target.matches("[type=search]") || event.metaKey || (event.altKey && event.key.length > 1)) return;
    event.preventDefault();
    if (event.key.length > 1) move(direction);
    else move(direction, kernels[current.kernel].steps.filter(({ firing }) => !firing));
  });
  const failure = kernels.flatMap(({ steps }) => steps).findLast(({ section }) => section.stage === "error");
  if (failure && !location.hash) go(failure);
  else goToAddress();
});
