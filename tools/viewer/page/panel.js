// What the side panel says. Names only ever become text nodes.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function row(title, detail, onclick) {
  return element("button", { className: "row", onclick }, title, element("small", {}, ...detail));
}

function table(entries) {
  const cells = entries.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  return element("dl", {}, ...cells);
}

function section(title, children) {
  return children.length ? [element("h3", {}, title), ...children] : [];
}

const grouped = (number) => number.toLocaleString("en");
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);
const typeOf = (tensor) => `${tensor.dtype} [${tensor.shape?.join(", ") ?? "?"}]`;
const placeName = (place) =>
  place ? `${data.loopCount > 1 ? `loop ${place[0] + 1}, ` : ""}block ${place[1]}` : "outside the blocks";

function weightBytes(members) {
  const read = new Set(members.flatMap((node) => node.inputs));
  return grouped(sum([...read].map((tensor) => (tensor.role === "weight" ? tensor.bytes : 0))));
}

function operations(members) {
  const costs = members.map((node) => node.cost).filter(Boolean);
  if (!costs.length) return "not counted";
  const [fixed, growing] = [0, 1].map((term) => sum(costs.map((cost) => cost[term])));
  const terms = [fixed || !growing ? grouped(fixed) : "", growing ? `${grouped(growing)} × context` : ""];
  return (costs.length < members.length ? "at least " : "") + terms.filter(Boolean).join(" + ");
}

/** Whether this target runs a kernel of ours, and then every provider that has one. */
function kernelFacts(node) {
  if (!node.own) return [["our kernel", "no, a stock op"]];
  const { kernels } = node.own;
  return [
    ["our kernel", kernels.includes(data.kernelProvider) ? `yes, on ${data.kernelProvider}` : "no, its body"],
    ["kernels exist for", kernels.join(", ") || "no provider"],
  ];
}

function modelPanel() {
  const hints = [
    "Click a block to open it, or a pass to see what it changed.",
    "Drag to pan, and scroll to zoom. ← and → step through the passes, and Esc comes back here.",
  ];
  return [
    element("h2", {}, "Architecture"),
    table(Object.entries(data.facts)),
    ...hints.map((hint) => element("p", { className: "faint" }, hint)),
  ];
}

function sheetPanel(step, sheet, items) {
  const members = items.filter((item) => item.op);
  return [
    element("h2", {}, sheet === "ends" ? "Embedding and head" : `Block ${sheet.split(".")[1]}`),
    element("p", { className: "faint" }, `After ${step.name}. Click a node for its details.`),
    table([
      ["nodes", grouped(members.length)],
      ["weight bytes", weightBytes(members)],
      ["operations per token", operations(members)],
    ]),
  ];
}

function changesPanel(index, reveal) {
  const lists = Object.entries(changes[index]).flatMap(([kind, members]) => {
    const byOp = [...Map.groupBy(members, (node) => node.op)];
    return section(kind, byOp.map(([op, alike]) => row(
      element("span", { className: kind }, `${op} × ${grouped(alike.length)}`), [], () => reveal(alike[0]),
    )));
  });
  return [
    element("h2", {}, steps[index].name),
    element("p", {}, steps[index].summary),
    element("p", { className: "faint" }, lists.length ? "In the whole model:" : "It changed nothing."),
    ...lists,
  ];
}

function nodePanel(node, inspect) {
  const tensorRow = (tensor, parameter) => {
    const title = parameter ? `${parameter}: ${tensor.name}` : tensor.name;
    return row(title, [typeOf(tensor)], () => inspect(tensor));
  };
  const inputs = node.inputs.map((tensor, index) => tensorRow(tensor, node.own?.inputs[index]));
  return [
    element("h2", {}, node.op),
    element("p", { className: "faint" }, `${node.domain || "ai.onnx"}, ${placeName(node.place)}`),
    element("small", {}, node.name),
    element("p", {}, node.own?.summary ?? ""),
    table([
      ...kernelFacts(node),
      ["weight bytes", weightBytes([node])],
      ["operations per token", operations([node])],
    ]),
    ...section("Attributes", node.attributes.length ? [table(node.attributes)] : []),
    ...section("Inputs", inputs),
    ...section("Outputs", node.outputs.map((tensor) => tensorRow(tensor))),
  ];
}

function tensorPanel(tensor, step, reveal) {
  const rows = (side) => step.nodes
    .filter((node) => node[side].includes(tensor))
    .map((node) => row(node.op, [placeName(node.place)], () => reveal(node)));
  const stored = tensor.bytes ? [["bytes", grouped(tensor.bytes)]] : [];
  return [
    element("h2", {}, tensor.name),
    table([["kind", tensor.role], ["type", typeOf(tensor)], ...stored]),
    ...section("Made by", rows("outputs")),
    ...section("Read by", rows("inputs")),
  ];
}
