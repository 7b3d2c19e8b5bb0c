// The page of a web export. It is an example of stagefit.js, which works without it.

import { createElement, getElement, handleInputs, setText, showModelSummary } from "./predict_view.js";
import { loadModel } from "./stagefit.js";

async function predictFile(model, file) {
  const pixels = await model.loadPixels(file);
  const canvas = createElement("canvas", { width: pixels.width, height: pixels.height });
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  const prediction = { ...(await model.predictPixels(pixels)), preview: canvas.toDataURL() };
  return { model: model.description, prediction };
}

getElement("model-summary").textContent = "Loading the model…";
try {
  const model = await loadModel();
  showModelSummary(model.description);
  handleInputs((file) => predictFile(model, file));
  getElement("drop-zone").hidden = false;
} catch (error) {
  getElement("model-summary").textContent = "";
  setText(getElement("error"), `The model could not be loaded. ${error.message}`);
}
