// Prediction with a stagefit model in the browser.
//
//   import { loadModel } from "./stagefit.js";
//   const model = await loadModel();
//   const prediction = await model.predict(file); // or an image, video or canvas element

import { loadPixels, mirrorRaster } from "./preprocessing.js";
import { InferenceSession, Tensor } from "./runtime/ort.js";

const LABEL_SEPARATOR = "|";

/** Loads model.json and model.onnx from `directoryUrl`, which ends in a slash. The default is this directory. */
export async function loadModel(directoryUrl = new URL(".", import.meta.url)) {
  const [description, content] = await Promise.all([
    fetchFile(`${directoryUrl}model.json`).then((response) => response.json()),
    fetchFile(`${directoryUrl}model.onnx`).then((response) => response.arrayBuffer()),
  ]);
  return new Model(description, await InferenceSession.create(content));
}

async function fetchFile(url) {
  // Revalidate, so that a cached description is never paired with a newer model.
  const response = await fetch(url, { cache: "no-cache" });
  if (!response.ok) throw new Error(`Could not load ${url}: status ${response.status}.`);
  return response;
}

class Model {
  #session;
  #runQueue = Promise.resolve();

  constructor(description, session) {
    this.description = description;
    this.#session = session;
  }

  /** Returns the model's input for `source`, as `ImageData`. */
  loadPixels(source) {
    return loadPixels(source, this.description);
  }

  /** Returns the fields of `stagefit predict --json`, with up to `top` classes. */
  async predict(source, options) {
    return this.predictPixels(await this.loadPixels(source), options);
  }

  /** Returns the prediction for a result of `loadPixels`. */
  async predictPixels(pixels, { top = 5 } = {}) {
    const results = await this.#runSession(pixels);
    let outputs = [...results.outputs.data];
    if (this.description.flip) {
      const mirroredOutputs = (await this.#runSession(mirrorRaster(pixels))).outputs.data;
      outputs = outputs.map((output, index) => Math.fround((output + mirroredOutputs[index]) / 2));
    }
    if (!outputs.every(Number.isFinite)) throw new Error("The model's outputs are not finite.");
    const prediction = decodeOutputs(outputs, this.description, top);
    prediction.familiar = results.familiar ? results.familiar.data[0] >= 0.5 : null;
    if (results.map) {
      const [, rowCount, columnCount] = results.map.dims;
      const getRow = (_, row) => [...results.map.data.subarray(row * columnCount, (row + 1) * columnCount)];
      prediction.map = Array.from({ length: rowCount }, getRow);
    }
    return prediction;
  }

  /** Runs one image. Calls are serialized, because a session rejects concurrent runs. */
  #runSession({ data, width, height }) {
    const rgb = Float32Array.from(data.filter((_, offset) => offset % 4 !== 3));
    const run = this.#runQueue.then(() => this.#session.run({ pixels: new Tensor(rgb, [1, height, width, 3]) }));
    this.#runQueue = run.catch(() => {});
    return run;
  }
}

/** Applies the decision rule of `description` to one image's `outputs`. */
export function decodeOutputs(outputs, description, top = 5) {
  const { task, classes } = description;
  if (task === "number") {
    const value = outputs[0] + description.output_offset;
    const prediction = { label: String(value), probability: null, top: [], value };
    if (description.typical_error !== null) prediction.typical_error = description.typical_error;
    return prediction;
  }
  // A Map, because a class may be named like a property of Object, such as "constructor".
  const thresholds = new Map(Object.entries(description.thresholds));
  const entries = classes.map((label, index) => ({ label, probability: outputs[index] }));
  const reachesThreshold = ({ label, probability }) => probability >= thresholds.get(label);
  if (task === "anomaly") {
    const label = classes[Number(reachesThreshold(entries[1]))];
    return { label, probability: null, top: [], score: outputs[1], threshold: thresholds.get(classes[1]) };
  }
  const ranking = entries.toSorted((first, second) => second.probability - first.probability);
  if (task === "multi") {
    const labels = entries.filter(reachesThreshold).map(({ label }) => label);
    const factors = entries.map((entry) => (reachesThreshold(entry) ? entry.probability : 1 - entry.probability));
    const probability = factors.reduce((product, factor) => product * factor);
    return { label: labels.join(LABEL_SEPARATOR), probability, top: ranking.slice(0, top), labels };
  }
  const answer = ranking.find(reachesThreshold) ?? ranking.find(({ label }) => !thresholds.has(label)) ?? ranking[0];
  const prediction = { ...answer, top: [answer, ...ranking.filter((entry) => entry !== answer)].slice(0, top) };
  const threshold = thresholds.get(answer.label) ?? thresholds.get(ranking[0].label);
  return threshold === undefined ? prediction : { ...prediction, threshold };
}
