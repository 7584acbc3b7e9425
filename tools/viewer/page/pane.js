// One figure, with panning and zooming.

const SCALES = { least: 0.05, most: 4, fitted: 1.25, legible: 0.7 };
const DRAG_THRESHOLD = 4;

class Pane {
  /** `choose` is told of the box or the frame that was clicked, or of null for the background. */
  constructor(element, choose) {
    Object.assign(this, { element, svg: null, figure: null, x: 0, y: 0, scale: 1 });
    element.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    element.addEventListener("pointerdown", (event) => this.press(event, choose));
    element.addEventListener("keydown", (event) => {
      if (event.key === "Enter" && event.target.matches(".box")) choose(event.target, this);
    });
    element.querySelector("[data-fit]").onclick = () => this.fit();
    for (const button of element.querySelectorAll("[data-zoom]")) {
      button.onclick = () =>
        this.zoom(Number(button.dataset.zoom), element.clientWidth / 2, element.clientHeight / 2);
    }
  }

  /** Returns whether the figure is another than before. */
  show(figure, items, label) {
    this.svg?.remove();
    const parsed = new DOMParser().parseFromString(data.figures[figure], "image/svg+xml");
    this.svg = this.element.appendChild(parsed.documentElement);
    this.boxes = [...this.svg.querySelectorAll(".box")];
    for (const box of this.boxes) box.setAttribute("tabindex", 0);
    this.element.querySelector(".label").textContent = label;
    const another = figure !== this.figure;
    Object.assign(this, { figure, items });
    this.place();
    return another;
  }

  /** Gives each box the class that `markOf` has for its item, and its links the same. */
  mark(markOf) {
    const marks = this.items.map(markOf);
    this.boxes.forEach((box, index) => marks[index] && box.classList.add(marks[index]));
    for (const link of this.svg.querySelectorAll(".link")) {
      const mark = marks[link.dataset.tail] ?? marks[link.dataset.head];
      if (mark && mark !== "changed") link.classList.add(mark);
    }
    return this.boxes.filter((_, index) => marks[index]);
  }

  select(item) {
    for (const old of this.svg.querySelectorAll(".selected")) old.classList.remove("selected");
    return this.mark((shown) => (shown === item ? "selected" : null));
  }

  /** Shows these boxes and some of their surroundings, or the whole figure. */
  fit(boxes = []) {
    const origin = this.svg.getBoundingClientRect();
    const areas = boxes.length ? boxes.map((box) => box.getBoundingClientRect()) : [origin];
    const edge = (pick, side, from) =>
      (pick(...areas.map((area) => area[side])) - origin[from]) / this.scale;
    const [left, right] = [edge(Math.min, "left", "left"), edge(Math.max, "right", "left")];
    const [top, bottom] = [edge(Math.min, "top", "top"), edge(Math.max, "bottom", "top")];
    const { clientWidth: width, clientHeight: height } = this.element;
    const padding = boxes.length ? 260 : 0;
    const whole = Math.min(width / (right - left + padding), height / (bottom - top + padding));
    this.scale = Math.min(whole, boxes.length ? 1 : SCALES.fitted);
    this.x = (width - (left + right) * this.scale) / 2;
    this.y = (height - (top + bottom) * this.scale) / 2;
    this.place();
  }

  /** As much of the figure's top as can be read. */
  fitLegibly() {
    this.fit();
    const across = this.element.clientWidth / this.svg.width.baseVal.value;
    const scale = Math.min(SCALES.legible, across);
    if (this.scale < scale) this.zoom(scale / this.scale, this.element.clientWidth / 2, this.y);
  }

  zoom(factor, aroundX, aroundY) {
    const scale = Math.min(SCALES.most, Math.max(SCALES.least, this.scale * factor));
    this.x = aroundX - ((aroundX - this.x) * scale) / this.scale;
    this.y = aroundY - ((aroundY - this.y) * scale) / this.scale;
    this.scale = scale;
    this.place();
  }

  place() {
    this.svg.style.transform = `translate(${this.x}px, ${this.y}px) scale(${this.scale})`;
  }

  wheel(event) {
    event.preventDefault();
    const { left, top } = this.element.getBoundingClientRect();
    // A pinch on a trackpad arrives as small steps of the wheel with Ctrl held.
    const factor = Math.exp(-event.deltaY * (event.ctrlKey ? 0.01 : 0.002));
    this.zoom(factor, event.clientX - left, event.clientY - top);
  }

  press(start, choose) {
    if (start.button !== 0 || start.target.closest("button")) return;
    const { x, y, element } = this;
    let dragged = false;
    element.setPointerCapture(start.pointerId);
    element.onpointermove = (event) => {
      const [across, down] = [event.clientX - start.clientX, event.clientY - start.clientY];
      dragged ||= Math.hypot(across, down) > DRAG_THRESHOLD;
      if (dragged) Object.assign(this, { x: x + across, y: y + down }).place();
    };
    element.onpointerup = element.onpointercancel = (event) => {
      element.onpointermove = element.onpointerup = element.onpointercancel = null;
      if (!dragged && event.type === "pointerup") choose(start.target.closest(".box, .frame"), this);
    };
  }
}
