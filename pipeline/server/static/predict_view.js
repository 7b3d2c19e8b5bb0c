// The view that `stagefit serve` and the web export share. Class and file names are only ever assigned to `textContent`.

const MAX_RESULT_COUNT = 50;
const MAP_COLOR = [255, 30, 30];
const MAX_MAP_ALPHA = 190;

export const getElement = (id) => document.getElementById(id);
const formatPercentage = (share) => `${(100 * share).toFixed(1)}%`;
const formatNumber = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3, maximumFractionDigits: 0, roundingPriority: "morePrecision" });

let predictFile;
let predictionQueue = Promise.resolve();

export function setText(element, text) {
  element.textContent = text;
  element.hidden = !text;
}

export function createElement(tagName, properties) {
  return Object.assign(document.createElement(tagName), properties);
}

export function showModelSummary(model) {
  const shownClasses = model.classes.slice(0, 8).join(", ");
  const remainder = model.classes.length > 8 ? ` and ${model.classes.length - 8} more` : "";
  getElement("model-summary").textContent = `Predicts ${shownClasses}${remainder}.`;
}

// Results

function predictFiles(files) {
  for (const file of files) {
    const card = getElement("result-template").content.firstElementChild.cloneNode(true);
    card.querySelector(".path").textContent = file.name;
    card.querySelector(".images").hidden = true;
    getElement("results").prepend(card);
    // One file at a time, so that any number of files stays within the limits on requests and memory.
    predictionQueue = predictionQueue.then(() => showResult(file, card));
  }
}

async function showResult(file, card) {
  try {
    const { model, prediction } = await predictFile(file);
    await showImages(card, file, prediction);
    showAnswer(card, model, prediction);
  } catch (error) {
    card.querySelector(".answer").textContent = error.message;
    card.querySelector(".answer").classList.add("wrong");
  }
  removeOldResults();
}

function removeOldResults() {
  const finishedCards = [...document.querySelectorAll(".result:has(.original[src], .wrong)")];
  for (const card of finishedCards.slice(MAX_RESULT_COUNT)) {
    URL.revokeObjectURL(card.querySelector(".original").src);
    card.remove();
  }
}

function showAnswer(card, model, prediction) {
  let answer = prediction.label;
  let detail = "";
  if ("value" in prediction) {
    answer = `${model.classes[0]} ${formatNumber(prediction.value)}`;
    if ("typical_error" in prediction) detail = `Typically off by ${formatNumber(prediction.typical_error)}.`;
  } else if ("labels" in prediction) {
    answer = prediction.labels.join(", ") || "No label";
  } else if ("score" in prediction) {
    detail = `Score ${prediction.score.toFixed(3)}; anomalous from ${prediction.threshold.toFixed(3)}.`;
  } else if ("threshold" in prediction) {
    detail = `Decided by a threshold of ${formatPercentage(prediction.threshold)}.`;
  }
  card.querySelector(".answer").textContent = answer;
  setText(card.querySelector(".detail"), detail);
  if (prediction.familiar !== null) {
    const familiar = card.querySelector(".familiar");
    familiar.classList.add(prediction.familiar ? "muted" : "unfamiliar");
    const unfamiliarText = "Unfamiliar: unlike the training images, so the answer is unreliable.";
    setText(familiar, prediction.familiar ? "Familiar: like the training images." : unfamiliarText);
  }
  for (const { label, probability } of prediction.top) {
    card.querySelector(".classes").append(
      createElement("span", { className: "name", textContent: label }),
      createElement("progress", { value: probability, ariaLabel: label }),
      createElement("span", { className: "percentage", textContent: formatPercentage(probability) }),
    );
  }
}

async function showImages(card, file, prediction) {
  const original = card.querySelector(".original");
  original.src = URL.createObjectURL(file);
  await original.decode().catch(() => {
    // The browser cannot display every format that the server reads, such as TIFF and DICOM.
    URL.revokeObjectURL(original.src);
    original.src = prediction.preview;
  });
  if (prediction.map) {
    const preview = createElement("img", { src: prediction.preview });
    await preview.decode();
    drawMap(card.querySelector("canvas"), preview, prediction.map);
    card.querySelector(".map").hidden = false;
  }
  card.querySelector(".images").hidden = false;
}

/** Draws the positive scores over `preview`. Their scale is at least 1, so that a normal image stays clear. */
function drawMap(canvas, preview, rows) {
  const scores = rows.flat();
  const scale = Math.max(1, ...scores);
  const pixels = scores.flatMap((score) => [...MAP_COLOR, MAX_MAP_ALPHA * Math.sqrt(Math.max(score, 0) / scale)]);
  const overlay = createElement("canvas", { width: rows[0].length, height: rows.length });
  overlay.getContext("2d").putImageData(new ImageData(Uint8ClampedArray.from(pixels), overlay.width), 0, 0);
  canvas.width = preview.width;
  canvas.height = preview.height;
  for (const layer of [preview, overlay]) canvas.getContext("2d").drawImage(layer, 0, 0, canvas.width, canvas.height);
}

// The camera

function setCameraStream(stream) {
  const video = getElement("camera");
  video.srcObject?.getTracks().forEach((track) => track.stop());
  video.srcObject = stream;
  for (const id of ["camera", "capture-frame", "stop-camera"]) getElement(id).hidden = !stream;
  for (const id of ["drop-hint", "choose-files", "start-camera"]) getElement(id).hidden = Boolean(stream);
}

async function startCamera() {
  if (!navigator.mediaDevices) {
    // A page over plain HTTP from another machine gets no video stream, but a phone can still take a photo for it.
    getElement("capture-input").click();
    return;
  }
  try {
    setCameraStream(await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment", width: 1920 } }));
    setText(getElement("error"), "");
  } catch (error) {
    setText(getElement("error"), `The camera is not available: ${error.message}`);
  }
}

function captureFrame() {
  const video = getElement("camera");
  if (!video.videoWidth) return; // no frame has arrived yet
  const canvas = createElement("canvas", { width: video.videoWidth, height: video.videoHeight });
  canvas.getContext("2d").drawImage(video, 0, 0);
  const name = `Camera, ${new Date().toLocaleTimeString()}`;
  canvas.toBlob((blob) => predictFiles([new File([blob], name, { type: blob.type })]), "image/jpeg", 0.95);
}

// Events

/** Passes each chosen, dropped, pasted or captured file to `predict`, which resolves to { model, prediction }. */
export function handleInputs(predict) {
  predictFile = predict;
  getElement("choose-files").addEventListener("click", () => getElement("file-input").click());
  getElement("start-camera").addEventListener("click", startCamera);
  getElement("capture-frame").addEventListener("click", captureFrame);
  getElement("stop-camera").addEventListener("click", () => setCameraStream(null));
  for (const input of document.querySelectorAll("input[type=file]")) {
    input.addEventListener("change", () => {
      predictFiles([...input.files]);
      input.value = ""; // so that choosing the same file again is a change
    });
  }
  document.addEventListener("paste", (event) => predictFiles(event.clipboardData.files));
  for (const type of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(type, (event) => {
      event.preventDefault();
      getElement("drop-zone").classList.toggle("dragging", type === "dragover");
      if (type === "drop") predictFiles(event.dataTransfer.files);
    });
  }
}
