// The page of `stagefit serve`.

import { getElement, handleInputs, setText, showModelSummary } from "./predict_view.js";

let apiKey = "";

class ResponseError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function fetchJson(url, options = {}) {
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  const response = await fetch(url, { ...options, headers }).catch(() => {
    throw new Error("The server did not answer. Check that it is running.");
  });
  if (response.ok) return response.json();
  const body = await response.json().catch(() => ({}));
  throw new ResponseError(body.detail ?? `The server answered with status ${response.status}.`, response.status);
}

/** Returns the description of the current model, which the server may replace at any time. */
async function refreshModel() {
  const model = await fetchJson("model");
  showModelSummary(model);
  return model;
}

async function connectToServer() {
  try {
    await refreshModel();
    setText(getElement("error"), "");
    getElement("key-form").hidden = true;
    getElement("drop-zone").hidden = false;
  } catch (error) {
    const needsKey = error.status === 401;
    getElement("key-form").hidden = !needsKey && !apiKey;
    setText(getElement("error"), needsKey ? apiKey && "That API key is wrong." : error.message);
  }
}

async function predictFile(file) {
  const model = await refreshModel();
  if (file.size > model.limits.max_bytes) {
    throw new Error(`The file is over the limit of ${model.limits.max_bytes.toLocaleString("en")} bytes.`);
  }
  const body = new FormData();
  body.append("files", file);
  const [prediction] = await fetchJson(`predict?top=5&preview=true&map=${model.has_maps}`, { method: "POST", body });
  return { model, prediction };
}

getElement("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = getElement("api-key").value.trim();
  connectToServer();
});
handleInputs(predictFile);
connectToServer();
