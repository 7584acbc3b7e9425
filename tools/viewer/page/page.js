// What is on show, and the controls that change it.

const byId = (id) => document.getElementById(id);
const lastStep = steps.length - 1;
const [before, after] = ["before", "after"].map((id) => new Pane(byId(id), choose));

/** A sheet of null is the architecture. */
let state = { sheet: null, step: lastStep, compare: false };

function go(change) {
  state = { ...state, ...change };
  history.pushState(state, "");
  render();
}

function render() {
  const { sheet, step } = state;
  const compared = sheet !== null && state.compare && step > 0;
  const resized = before.element.hidden === compared;
  before.element.hidden = !compared;
  after.element.classList.toggle("openable", sheet === null);
  if (sheet === null) {
    after.show(data.architecture.figure, [], "");
    after.fit();
  } else if (compared) {
    showDifference(before, steps[step - 1], steps[step], "removed", "Before");
    showDifference(after, steps[step], steps[step - 1], "added", `After ${steps[step].name}`);
  } else {
    const { figure, items } = openSheet(steps[step], sheet);
    if (after.show(figure, items, "") || resized) after.fitLegibly();
  }
  showControls();
  inspect(null);
}

function showDifference(pane, step, other, absent, label) {
  const { figure, items } = openSheet(step, state.sheet);
  pane.show(figure, items, label);
  const marked = pane.mark((item) => difference(item, other, absent));
  pane.svg.classList.toggle("compared", marked.length > 0);
  pane.fit(marked);
}

function showControls() {
  const inBlock = state.sheet !== null && state.sheet !== "ends";
  byId("where").hidden = state.sheet === null;
  byId("block-choice").hidden = !inBlock;
  byId("loop-choice").hidden = !inBlock || data.loopCount < 3;
  if (inBlock) {
    const [loop, block] = state.sheet.split(".").map(Number);
    [byId("loop").value, byId("block").value] = [loop + 1, block];
  }
  Object.assign(byId("compare"), { checked: state.compare, disabled: state.step === 0 });
  byId("home").ariaCurrent = state.sheet === null;
  [...byId("steps").children].forEach((button, index) => {
    button.ariaCurrent = state.sheet !== null && index === state.step;
  });
}

/** The step that holds an item. What a pass removed is only in the one before. */
function stepWith(item) {
  return steps[state.step].byKey.get(keyOf(item)) === item ? state.step : state.step - 1;
}

function shownPanes() {
  return [before, after].filter((pane) => !pane.element.hidden);
}

function inspect(item) {
  for (const pane of shownPanes()) pane.select(item);
  let content;
  if (item?.op) content = nodePanel(item, inspect);
  else if (item) content = tensorPanel(item, steps[stepWith(item)], reveal);
  else if (state.sheet === null) content = modelPanel();
  else if (!before.element.hidden) content = changesPanel(state.step, reveal);
  else content = sheetPanel(steps[state.step], state.sheet, after.items);
  byId("panel").replaceChildren(...content);
}

function reveal(node) {
  if (!shownPanes().some((pane) => pane.items.includes(node))) go({ sheet: sheetOf(node.place) });
  inspect(node);
  for (const pane of shownPanes()) {
    if (pane.items.includes(node)) pane.fit(pane.select(node));
  }
}

function choose(target, pane) {
  if (state.sheet !== null) return inspect(pane.items[target?.dataset.box] ?? null);
  if (!target) return;
  const { opens, frames } = data.architecture;
  const box = target.dataset.box ?? frames.indexOf(Number(target.dataset.frame));
  go({ sheet: sheetOf(opens[box]), step: lastStep, compare: false });
}

/** Stays on the open sheet if the pass touched it, and otherwise goes to one that it did.
 *  Nodes that only changed count if none came or went, as they mostly just read the new ones. */
function showPass(step) {
  if (step < 0 || step > lastStep) return;
  const { added = [], removed = [], changed = [] } = changes[step] ?? {};
  const exchanged = [...removed, ...added];
  const touched = (exchanged.length ? exchanged : changed).map((node) => sheetOf(node.place));
  const open = state.sheet ?? sheetOf([0, 0]);
  const stays = !touched.length || touched.includes(open);
  go({ step, compare: true, sheet: stays ? open : (touched.find((s) => s !== "ends") ?? "ends") });
}

function stepButton(step, index) {
  const counts = Object.entries(changes[index] ?? {}).filter(([, members]) => members.length);
  const signs = { added: "+", removed: "−", changed: "~" };
  const detail = counts.map(([kind, members]) =>
    element("span", { className: kind }, `${signs[kind]}${grouped(members.length)}  `));
  const otherwise = index ? "no change" : `${grouped(step.nodes.length)} nodes`;
  return row(step.name, detail.length ? detail : [otherwise], () => showPass(index));
}

function chooseBlock() {
  const sheet = sheetOf([byId("loop").valueAsNumber - 1, byId("block").valueAsNumber]);
  if (sheet in steps[state.step].sheets) go({ sheet });
}

byId("steps").append(...steps.map(stepButton));
byId("home").onclick = () => go({ sheet: null, step: lastStep, compare: false });
byId("compare").onchange = (event) => go({ compare: event.target.checked });
Object.assign(byId("block"), { max: data.blockCount - 1, oninput: chooseBlock });
Object.assign(byId("loop"), { max: data.loopCount, oninput: chooseBlock });
connectSearch(byId("search"), byId("results"), () => steps[state.step], reveal);

document.addEventListener("keydown", (event) => {
  const typing = event.target.matches("input:not([type=checkbox])");
  const action = {
    "/": () => byId("search").focus(),
    Escape: () => byId("home").click(),
    ArrowLeft: () => showPass(state.step - 1),
    ArrowRight: () => showPass(state.sheet === null ? 0 : state.step + 1),
  }[event.key];
  if (action && !typing && !event.altKey && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    action();
  }
});
window.onpopstate = (event) => {
  state = event.state;
  render();
};
window.onresize = () => shownPanes().forEach((pane) => pane.fit());

history.replaceState(state, "");
render();
