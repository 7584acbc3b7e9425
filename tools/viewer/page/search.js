// Find nodes in every block, by op, name, place or the names of their tensors.

const MOST_RESULTS = 40;

function matching(step, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  step.haystack ??= step.nodes.map((node) => {
    const names = [...node.inputs, ...node.outputs].map((tensor) => tensor.name);
    return [node.op, node.name, ...names].join(" ").toLowerCase();
  });
  // A bare number is a block's, and not part of some name.
  const fits = (word, index) =>
    /^\d+$/.test(word) ? step.nodes[index].place?.[1] === Number(word) : step.haystack[index].includes(word);
  return words.length ? step.nodes.filter((_, index) => words.every((word) => fits(word, index))) : [];
}

function connectSearch(input, results, currentStep, reveal) {
  const close = () => {
    results.hidden = true;
    input.blur();
  };
  input.oninput = input.onfocus = () => {
    const step = currentStep();
    const found = matching(step, input.value);
    const rows = found.slice(0, MOST_RESULTS).map((node) => {
      const weights = node.inputs.filter((tensor) => tensor.role === "weight");
      const detail = [placeName(node.place), ...weights.map((weight) => weight.name)].join(" · ");
      return row(node.op, [detail], () => {
        close();
        reveal(node);
      });
    });
    const total = element("small", { className: "row" }, `${grouped(found.length)} found after ${step.name}`);
    results.replaceChildren(total, ...rows);
    results.hidden = !input.value.trim();
  };
  input.onkeydown = (event) => {
    if (event.key === "Enter") results.querySelector("button")?.click();
    if (event.key === "Escape") close();
  };
  document.addEventListener("pointerdown", (event) => {
    if (!input.parentElement.contains(event.target)) results.hidden = true;
  });
}
