// The labelling app: the server stores each decision before the page shows it.

const POLL_MILLISECONDS = 700;
const token = new URLSearchParams(location.search).get("token");
const app = {
  status: null,
  classes: [],  // a new class comes last, so that no digit key changes its meaning
  queueName: "next",
  className: null,  // restricts the labelled images
  skippedIndices: [],
  isOffline: false,
};

// ---- Requests ----

const getUrl = path => `${path}?token=${encodeURIComponent(token)}`;
const listShownIndices = () => state.queue.items.map(item => item.index);

async function sendRequest(path, body = {}) {
  const content = body instanceof Blob ? {body} : {body: JSON.stringify(body), headers: {"Content-Type": "application/json"}};
  let response;
  try {
    response = await fetch(getUrl(path), {method: "POST", ...content});
  } catch {
    throw new Error("stagefit is not running. Your earlier decisions are saved. Start it again, and open the address that it prints.");
  }
  if (response.ok) return response;
  const {detail} = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : `The request failed with status ${response.status}.`);
}

const fetchJson = async (path, body) => (await sendRequest(path, body)).json();

function showError(message) {
  getElement("error").textContent = message;
  getElement("error").hidden = !message;
}

/** Return `action`, with its failure shown on the page. The result says whether it succeeded. */
function reportErrors(action, show = showError) {
  return async (...parameters) => {
    try {
      await action(...parameters);
      show("");
      return true;
    } catch (error) {
      show(error.message);
      return false;
    }
  };
}

// ---- State ----

/** Cards show the decisions made since their queue was loaded. Earlier ones are the items' labels. */
function applyStatus(status) {
  app.status = status;
  app.classes = [...new Set([...app.classes, ...status.classCounts.map(([name]) => name)])];
  state.decisions.clear();
  for (const [path, {label, revision}] of Object.entries(status.decisions)) {
    if (revision > state.queue.revision) state.decisions.set(path, label);
  }
}

function showServerQueue({status, ...queue}) {
  for (const item of queue.items) {
    item.thumbnailUrl = getUrl(`images/small/${item.index}`);
    item.largeUrl = getUrl(`images/large/${item.index}`);
  }
  state.queue = {...queue, revision: status.revision};
  state.isZoomed = false;
  applyStatus(status);
  const tabs = getElement("tabs");
  markPressedButton(tabs, [...tabs.children].findIndex(tab => tab.dataset.queue === app.queueName));
  showQueue(state.queue);
  scrollTo(0, 0);
}

async function loadQueue(name = app.queueName, className = app.className) {
  const queue = await fetchJson("queue", {name, class_name: className, skipped: app.skippedIndices});
  Object.assign(app, {queueName: name, className});
  showServerQueue(queue);
}

function openQueue(name, className = null) {
  if (state.drafts.size) keepEditAnd(reportErrors(() => loadQueue(name, className)));
  else runExclusively(reportErrors(() => loadQueue(name, className)));
}

async function recordDecisions(entries) {
  const labels = Object.fromEntries(entries.map(([item, label]) => [item.index, label]));
  applyStatus(await fetchJson("decisions", {labels, revision: app.status.revision, indices: listShownIndices()}));
}

async function finishQueue() {
  if (app.queueName === "labelled") return selectUndecided();
  app.skippedIndices.push(...state.queue.items.filter(isUndecided).map(item => item.index));
  await loadQueue();
}

async function undoDecision() {
  const queue = await fetchJson("undo", {revision: app.status.revision});
  const indices = queue.items.map(item => listShownIndices().indexOf(item.index));
  const isShown = indices.length && indices.every(index => index >= 0 && !isUndecided(state.queue.items[index]));
  if (isShown) {
    applyStatus(await fetchJson("status", {indices: listShownIndices()}));
    setSelection(indices.sort((a, b) => a - b));
  } else {
    Object.assign(app, {queueName: "next", className: null});
    showServerQueue(queue);
  }
}

/** Follow the features, the model, training and other tabs. Suggestions on screen never change under the user. */
async function pollStatus() {
  const queue = state.queue;
  let status;
  try {
    status = await fetchJson("status", {indices: listShownIndices()});
  } catch (error) {
    app.isOffline = true;
    return showError(error.message);
  }
  if (app.isOffline) showError("");
  app.isOffline = false;
  if (state.isBusy || queue !== state.queue || status.revision < app.status.revision) return;
  const undecidedItems = getSelectedItems().filter(isUndecided);
  applyStatus(status);
  if (undecidedItems.every(isUndecided)) return renderPage();
  // Another tab has decided the selection. Whatever the user does next was meant for those images.
  getElement("picker").close();
  setSelection([]);
  getElement("description").textContent = "Another tab has decided these photos. Choose a list above to go on.";
}

// ---- Rendering ----

function setText(id, text) {
  if (getElement(id).textContent !== text) getElement(id).textContent = text;  // keeps a selection of the text
}

function renderClassCounts(classCounts) {
  const maxCount = Math.max(...classCounts.map(([, count]) => count));
  const buttons = classCounts.map(([name, count]) => {
    const button = createButton(() => openQueue("labelled", name), name, createElement("strong", {}, formatInteger(count)));
    button.style.setProperty("--share", `${100 * count / maxCount}%`);
    return button;
  });
  replaceChangedChildren(getElement("class-counts"), buttons);
}

function describeTraining({state: trainingState, isOutdated, log}, labelCount) {
  switch (trainingState) {
    case "none": return `Train a model on the ${formatCount(labelCount, "labelled photo")}.`;
    case "running": return `Training. You can go on labelling. ${log.split("\n").at(-1)}`;
    case "failed": return "Training did not finish. Its output is below.";
    default: return isOutdated ? "The model is ready. Train again to use your later decisions." : "The model is ready.";
  }
}

function renderTraining({training, labelCount}) {
  setText("training-summary", describeTraining(training, labelCount));
  setText("command", training.command);
  setText("training-log", training.log);
  setText("test-note", training.testsOnChecks
    ? "It tests the model on your spot checks."
    : "Its test photos are not a random sample of yours, so its accuracy may differ from the estimate.");
  getElement("train").disabled = training.state === "running";
  getElement("results").hidden = training.state !== "finished";
  getElement("training-details").hidden = training.state === "none";
  getElement("training-details").open ||= training.state === "failed";
}

function renderExtras() {
  const status = app.status;
  const labelledText = `${formatInteger(status.labelCount)} of ${formatInteger(status.imageCount)} labelled`;
  const isExtracting = status.analyzedCount < status.imageCount;
  const extractionText = `Analysed ${formatInteger(status.analyzedCount)} of ${formatCount(status.imageCount, "photo")}.`;
  const selectedText = state.queue.isBatch ? `${formatCount(state.selection.length, "photo")} selected · ` : "";
  setText("progress", selectedText + labelledText);
  setText("label-count", labelledText);
  setText("issue-count", status.issueCount ? `(${formatInteger(status.issueCount)})` : "");
  setText("extraction-text", extractionText);
  setText("estimate", status.estimate);
  setText("trend", status.trend);
  setText("warnings", status.warnings.join(" "));
  getElement("extraction").hidden = !isExtracting;
  getElement("extraction-bar").value = status.analyzedCount / status.imageCount;
  renderClassCounts(status.classCounts);
  renderTraining(status);
}

// ---- Finishing ----

async function startTraining() {
  app.status.training = (await fetchJson("train")).training;
  renderPage();
}

async function downloadFile(button, path, fileName) {
  const title = button.textContent;
  Object.assign(button, {disabled: true, textContent: "Preparing…"});
  try {
    const content = await (await sendRequest(path)).blob();
    createElement("a", {href: URL.createObjectURL(content), download: fileName}).click();
  } finally {
    Object.assign(button, {disabled: false, textContent: title});
  }
}

function downloadExport(event) {
  const format = getElement("format").value;
  return downloadFile(event.target, `export/${format}`, `model-${format}.zip`);
}

async function predictTrialImage(event) {
  const [file] = event.target.files;
  if (!file) return;
  setText("trial-answer", "");
  Object.assign(getElement("trial-image"), {src: URL.createObjectURL(file), hidden: false});
  const {text} = await fetchJson("predict", file);
  if (event.target.files[0] === file) setText("trial-answer", text);
}

// ---- Startup ----

function bindAppEvents() {
  const showFinishError = message => setText("finish-error", message);
  for (const tab of getElement("tabs").children) tab.onclick = () => openQueue(tab.dataset.queue);
  getElement("save").onclick = () => keepEditAnd(() => getElement("finish-dialog").showModal());
  getElement("report").href = getUrl("report");
  getElement("train").onclick = reportErrors(startTraining, showFinishError);
  getElement("download-export").onclick = reportErrors(downloadExport, showFinishError);
  getElement("download-table").onclick = reportErrors(event => downloadFile(event.target, "table", "labels.csv"), showFinishError);
  getElement("trial-file").onchange = reportErrors(predictTrialImage, showFinishError);
}

async function startApp() {
  const queue = await fetchJson("queue", {name: app.queueName});
  startPage({
    listClasses: () => app.classes,
    listValues: () => app.status.valueRange,
    canUndo: () => app.status.canUndo,
    recordDecisions: reportErrors(recordDecisions, message => showError(message && `Not saved. ${message}`)),
    undoDecision: reportErrors(undoDecision),
    finishQueue: reportErrors(finishQueue),
    renderExtras,
  });
  bindAppEvents();
  showServerQueue(queue);
  while (true) {
    await new Promise(resolve => setTimeout(resolve, POLL_MILLISECONDS));
    await pollStatus();
  }
}

reportErrors(startApp)();
