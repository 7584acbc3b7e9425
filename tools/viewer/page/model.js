// The data that web_page.py writes, as objects. Equal nodes are one object in every step.

const data = JSON.parse(document.getElementById("data").textContent);

const tensors = data.tensors.map(([name, role, dtype, shape, bytes]) => (
  { name, role, dtype, shape, bytes }
));

const nodes = data.nodes.map(([name, op, domain, place, inputs, outputs, attributes, cost]) => ({
  name, op, domain, place, attributes, cost,
  inputs: inputs.map((number) => tensors[number]),
  outputs: outputs.map((number) => tensors[number]),
  own: domain === data.ownDomain ? data.ownOps[op] : undefined,
}));

const steps = data.steps.map((step) => {
  const members = step.nodes.map((number) => nodes[number]);
  const everything = members.flatMap((node) => [node, ...node.inputs, ...node.outputs]);
  return { ...step, nodes: members, byKey: new Map(everything.map((item) => [keyOf(item), item])) };
});

/** What stays the same of a node or a tensor from step to step. */
function keyOf(item) {
  return `${item.op ? "node" : "tensor"} ${item.name}`;
}

/** The sheet that shows a [loop, block]. The first loop is drawn beside the second. */
function sheetOf(place) {
  return place ? `${Math.max(place[0], Math.min(1, data.loopCount - 1))}.${place[1]}` : "ends";
}

function openSheet(step, sheet) {
  const [figure, numbers] = step.sheets[sheet];
  return { figure, items: numbers.map((number) => (number < 0 ? tensors[~number] : nodes[number])) };
}

/** "changed" or `absent`, if `other` has the item in another form or not at all. */
function difference(item, other, absent) {
  const counterpart = other.byKey.get(keyOf(item));
  return counterpart === item ? null : counterpart ? "changed" : absent;
}

/** The nodes that a step added, removed and changed. */
function changesOf(index) {
  const [before, after] = [steps[index - 1], steps[index]];
  const those = (step, other, kind) =>
    step.nodes.filter((node) => difference(node, other, "absent") === kind);
  return {
    removed: those(before, after, "absent"),
    added: those(after, before, "absent"),
    changed: those(after, before, "changed"),
  };
}

const changes = steps.map((_, index) => (index ? changesOf(index) : null));
