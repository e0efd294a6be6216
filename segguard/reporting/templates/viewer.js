// The image viewer. It overlays the layers of one .panel: a group of thumbnails, or a missed object's row,
// whose layers are side by side in one image.

const ZOOM_STEP = 1.5;
const MAX_ZOOM = 64;
const WHEEL_PIXELS_PER_STEP = 150;
const PAN_PIXELS = 60;

const viewer = document.getElementById("viewer");
const viewport = document.getElementById("viewport");
const layerStack = document.getElementById("layers");

let currentPanel = null;
let isLeavingHistoryEntry = false;
const visibility = { attacked: true, changes: false, labels: null }; // labels: null, "prediction" or "annotation"
const camera = { zoom: 1, x: 0, y: 0 }; // x and y: the image pixel at the center of the viewport
const activePointers = new Map();

const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

// Returns a new element that shows the layer, or undefined if the panel has no such layer.
function cloneLayerImage(panel, layerName) {
  const strip = panel.querySelector(".strip img");
  if (!strip) return panel.querySelector(`[data-layer="${layerName}"] img`)?.cloneNode();
  const layerNames = panel.closest(".example").dataset.layers.split(" ");
  if (!layerNames.includes(layerName)) return undefined;
  const image = Object.assign(strip.cloneNode(), { alt: layerName, loading: "eager" });
  const offset = -100 * layerNames.indexOf(layerName);
  Object.assign(image.style, { width: `${100 * layerNames.length}%`, left: `${offset}%` });
  return image;
}

function createOutline(panel) {
  const { outline, width, height } = panel.dataset;
  const percentages = outline.split(" ").map((value, index) => `${(100 * value) / (index % 2 ? height : width)}%`);
  const element = Object.assign(document.createElement("div"), { className: "outline" });
  ["left", "top", "width", "height"].forEach((property, index) => (element.style[property] = percentages[index]));
  return element;
}

function describePanel(panel) {
  if (!panel.matches("tr")) {
    const captions = [panel.closest(".example").querySelector("summary"), panel.querySelector(".hint")];
    return captions.map((caption) => caption.textContent).join(". ");
  }
  const headers = [...panel.closest("table").querySelectorAll("th")];
  const fields = headers.map((header) => `${header.textContent}: ${panel.cells[header.cellIndex].textContent}`);
  return [...fields, "lossy" in panel.dataset ? "lossy" : "lossless"].join(" · ");
}

function computeFitZoom() {
  const { width, height } = currentPanel.dataset;
  return Math.min(viewport.clientWidth / width, viewport.clientHeight / height);
}

function openPanel(panel) {
  currentPanel = panel;
  const example = panel.closest(".example");
  document.getElementById("viewer-title").textContent = describePanel(panel);
  layerStack.classList.toggle("dense", example.matches(".dense"));
  document.getElementById("viewer-legend").replaceChildren(...example.querySelector(".legend").cloneNode(true).children);
  if (!viewer.open) {
    viewer.showModal();
    viewport.focus();
    if (!isLeavingHistoryEntry) history.pushState({ viewer: true }, ""); // so that Back closes the viewer
  }
  updateVisibility({});
  zoomToFit();
}

function openThumbnail(thumbnail) {
  const layerName = thumbnail.dataset.layer ?? "attacked-labels";
  visibility.attacked = !layerName.startsWith("clean");
  visibility.changes = layerName === "changes";
  visibility.labels = layerName.endsWith("labels") ? "prediction" : layerName === "annotation" ? layerName : null;
  openPanel(thumbnail.closest(".panel"));
}

function updateVisibility(updates) {
  Object.assign(visibility, updates);
  const hasAnnotation = Boolean(cloneLayerImage(currentPanel, "annotation"));
  if (visibility.labels === "annotation" && !hasAnnotation) visibility.labels = null;
  const baseLayer = visibility.attacked ? "attacked" : "clean";
  const labelLayer = { prediction: `${baseLayer}-labels`, annotation: "annotation" }[visibility.labels];
  const images = [baseLayer, labelLayer, visibility.changes && "changes"].filter(Boolean).map((layerName) => {
    const image = cloneLayerImage(currentPanel, layerName);
    image.className = layerName === labelLayer ? "labels" : layerName;
    return image;
  });
  layerStack.replaceChildren(...images);
  if (currentPanel.dataset.outline) layerStack.append(createOutline(currentPanel));

  const buttonStates = {
    before: !visibility.attacked,
    after: visibility.attacked,
    changes: visibility.changes,
    prediction: visibility.labels === "prediction",
    annotation: visibility.labels === "annotation",
  };
  for (const [action, isPressed] of Object.entries(buttonStates)) {
    viewer.querySelector(`[data-action="${action}"]`).setAttribute("aria-pressed", isPressed);
  }
  viewer.querySelector('[data-action="annotation"]').hidden = !hasAnnotation;
}

function applyCamera() {
  const { width, height } = currentPanel.dataset;
  camera.x = clamp(camera.x, 0, width);
  camera.y = clamp(camera.y, 0, height);
  Object.assign(layerStack.style, {
    width: `${width * camera.zoom}px`,
    height: `${height * camera.zoom}px`,
    left: `${viewport.clientWidth / 2 - camera.x * camera.zoom}px`,
    top: `${viewport.clientHeight / 2 - camera.y * camera.zoom}px`,
    imageRendering: camera.zoom > 1 ? "pixelated" : "auto",
  });
  document.getElementById("zoom").value = `${Math.round(100 * camera.zoom)}%`;
}

function zoomToFit() {
  const { width, height } = currentPanel.dataset;
  Object.assign(camera, { zoom: computeFitZoom(), x: width / 2, y: height / 2 });
  applyCamera();
}

function panCamera(deltaX, deltaY) {
  camera.x += deltaX / camera.zoom;
  camera.y += deltaY / camera.zoom;
  applyCamera();
}

// Zooms about the position of `pointer`, by default about the center of the viewport.
function zoomCamera(factor, pointer) {
  const bounds = viewport.getBoundingClientRect();
  const offsetX = pointer ? pointer.clientX - bounds.left - bounds.width / 2 : 0;
  const offsetY = pointer ? pointer.clientY - bounds.top - bounds.height / 2 : 0;
  const previousZoom = camera.zoom;
  camera.zoom = clamp(previousZoom * factor, Math.min(1, computeFitZoom()), Math.max(MAX_ZOOM, computeFitZoom()));
  const relativeChange = camera.zoom / previousZoom - 1;
  panCamera(offsetX * relativeChange, offsetY * relativeChange);
}

function handlePointerMove(event) {
  const previousEvent = activePointers.get(event.pointerId);
  if (!previousEvent) return;
  activePointers.set(event.pointerId, event);
  const anchor = [...activePointers.values()].find((pointer) => pointer.pointerId !== event.pointerId);
  if (anchor) {
    const getDistance = (pointer) => Math.hypot(pointer.clientX - anchor.clientX, pointer.clientY - anchor.clientY) || 1;
    zoomCamera(getDistance(event) / getDistance(previousEvent), anchor);
  } else {
    panCamera(previousEvent.clientX - event.clientX, previousEvent.clientY - event.clientY);
  }
}

const toggleLabels = (labels) => updateVisibility({ labels: visibility.labels === labels ? null : labels });

function openAdjacentPanel(offset) {
  const panels = [...document.querySelectorAll(".panel")]; // in the current sort order
  openPanel(panels.at((panels.indexOf(currentPanel) + offset) % panels.length));
}

const actions = {
  before: () => updateVisibility({ attacked: false }),
  after: () => updateVisibility({ attacked: true }),
  toggleAttack: () => updateVisibility({ attacked: !visibility.attacked }),
  changes: () => updateVisibility({ changes: !visibility.changes }),
  prediction: () => toggleLabels("prediction"),
  annotation: () => toggleLabels("annotation"),
  zoomIn: () => zoomCamera(ZOOM_STEP),
  zoomOut: () => zoomCamera(1 / ZOOM_STEP),
  fit: zoomToFit,
  previous: () => openAdjacentPanel(-1),
  next: () => openAdjacentPanel(1),
  close: () => viewer.close(),
};

const keyBindings = {
  " ": actions.toggleAttack,
  m: actions.changes,
  p: actions.prediction,
  a: actions.annotation,
  "+": actions.zoomIn,
  "=": actions.zoomIn,
  "-": actions.zoomOut,
  0: actions.fit,
  pageup: actions.previous,
  pagedown: actions.next,
  arrowleft: () => panCamera(-PAN_PIXELS, 0),
  arrowright: () => panCamera(PAN_PIXELS, 0),
  arrowup: () => panCamera(0, -PAN_PIXELS),
  arrowdown: () => panCamera(0, PAN_PIXELS),
};

viewer.addEventListener("keydown", (event) => {
  const action = keyBindings[event.key.toLowerCase()];
  if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
// Enter activates a focused button. Space must not, and Firefox does that when the key is released.
viewer.addEventListener("keyup", (event) => event.key === " " && event.preventDefault());
viewer.addEventListener("close", () => {
  if (viewer.open || isLeavingHistoryEntry || !history.state?.viewer) return;
  isLeavingHistoryEntry = true;
  history.back();
});
window.addEventListener("popstate", () => {
  if (!isLeavingHistoryEntry) viewer.close();
  else if (viewer.open) history.pushState({ viewer: true }, ""); // it was reopened before history.back() completed
  isLeavingHistoryEntry = false;
});
for (const button of viewer.querySelectorAll("[data-action]")) {
  button.addEventListener("click", actions[button.dataset.action]);
}

viewport.addEventListener("pointerdown", (event) => {
  activePointers.set(event.pointerId, event);
  viewport.setPointerCapture(event.pointerId);
});
viewport.addEventListener("pointermove", handlePointerMove);
viewport.addEventListener("lostpointercapture", (event) => activePointers.delete(event.pointerId));
viewport.addEventListener("dblclick", (event) => zoomCamera(ZOOM_STEP ** 2, event));
viewport.addEventListener("wheel", (event) => {
  event.preventDefault();
  zoomCamera(ZOOM_STEP ** (-event.deltaY / WHEEL_PIXELS_PER_STEP), event);
});
window.addEventListener("resize", () => viewer.open && applyCamera());

document.querySelector("main").addEventListener("click", (event) => {
  const thumbnail = event.target.closest(".thumbnail, tr.panel");
  if (thumbnail) openThumbnail(thumbnail);
});
// The page embeds each image once, so the script clones the attacked image as the background of the markers.
for (const changes of document.querySelectorAll('[data-layer="changes"]')) {
  const underlay = cloneLayerImage(changes.closest(".panel"), "attacked");
  changes.append(Object.assign(underlay, { className: "underlay", alt: "" }));
}
document.documentElement.classList.add("scripted");
