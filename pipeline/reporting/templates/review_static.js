// The static review page: decisions stay in localStorage until the user saves them as a table.

// ---- Storage ----
// Browsers hold unsaved decisions under the keys `steps`, `saved` and `folder`, so these must not change.

const storage = {
  history: [],  // [path, label] per decision, or null for "clear all"; undo removes the last entry
  lastExport: {},
  downloadDirectory: pageData.downloadDirectory,
};

function replayHistory() {
  state.decisions.clear();
  for (const entry of storage.history) {
    if (entry) state.decisions.set(...entry);
    else state.decisions.clear();
  }
}

function readStorage() {
  try {
    const stored = JSON.parse(localStorage.getItem(pageData.storageKey));
    if (stored) Object.assign(storage, {history: stored.steps, lastExport: stored.saved, downloadDirectory: stored.folder});
  } catch {
    getElement("storage-warning").hidden = false;
  }
  replayHistory();
}

function writeStorage() {
  const stored = {steps: storage.history, saved: storage.lastExport, folder: storage.downloadDirectory};
  try {
    localStorage.setItem(pageData.storageKey, JSON.stringify(stored));
  } catch {
    getElement("storage-warning").hidden = false;
  }
  replayHistory();
}

// ---- Actions ----

function selectQueue(queue) {
  markPressedButton(getElement("tabs"), pageData.queues.indexOf(queue));
  showQueue(queue);
}

function recordDecisions(entries) {
  storage.history.push(...entries.map(([item, label]) => [item.path, label]));
  writeStorage();
  return true;
}

function undoDecision() {
  const [path] = storage.history.pop() ?? [];
  writeStorage();
  const hasPath = item => item.path === path;
  const queue = pageData.queues.find(candidate => candidate.items.some(hasPath));
  if (queue && queue !== state.queue) selectQueue(queue);
  if (queue) selectItem(queue.items.findIndex(hasPath));
  else selectUndecided();
}

function clearDecisions() {
  storage.history.push(null);
  state.drafts.clear();
  writeStorage();
  selectUndecided();
}

function renderExtras() {
  const decidedItems = pageData.queues.flatMap(queue => queue.items).filter(item => !isUndecided(item));
  const otherCount = state.decisions.size - decidedItems.length;
  getElement("other-decisions").textContent =
    otherCount ? `The table also holds ${formatCount(otherCount, "decision")} from another page of this run.` : "";
  getElement("clear").hidden = !state.decisions.size;
  getElement("save").disabled = !state.decisions.size && !state.drafts.size;
  const isListDone = state.queue.items.length && !state.selection.length;
  getElement("progress").textContent = `${formatInteger(state.decisions.size)} decided${isListDone ? ". This list is done." : ""}`;
}

// ---- Export ----
// Each distinct table gets its own file name and run directory, so that a command never reads an older table.

const ALTERED_CELL_PATTERN = new RegExp(`^(?:${pageData.alteredCellPattern})$`, "is");
const BYTE_ORDER_MARK = "\ufeff";

/** An apostrophe protects text that a spreadsheet would alter or evaluate. */
function formatCsvCell(text) {
  const protectedText = ALTERED_CELL_PATTERN.test(text) ? `'${text}` : text;
  return /[",\r\n]/.test(protectedText) ? `"${protectedText.replaceAll('"', '""')}"` : protectedText;
}

function formatCorrectionsCsv() {
  const text = [["path", "label"], ...state.decisions].map(row => row.map(formatCsvCell).join(",") + "\n").join("");
  const isAscii = /^[\0-\x7f]*$/.test(text);
  return isAscii ? text : BYTE_ORDER_MARK + text;
}

function quoteShellWord(word) {
  if (pageData.isWindows) {
    // Backslashes are doubled only before a quote. PowerShell reads an unquoted comma as a list.
    return /^[\w=:.\\/-]+$/.test(word) ? word : `"${word.replace(/(\\*)"/g, '$1$1\\"').replace(/\\+$/, "$&$&")}"`;
  }
  return /^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", `'"'"'`)}'`;
}

function renderTrainCommand() {
  const separator = pageData.isWindows ? "\\" : "/";
  const tablePath = storage.downloadDirectory.replace(/[\\/]$/, "") + separator + getElement("file-name").textContent;
  const value = /: | #/.test(tablePath) ? JSON.stringify(tablePath) : tablePath;  // --set parses YAML
  const runPath = pageData.nextRunPath + (storage.lastExport.count > 1 ? `-${storage.lastExport.count}` : "");
  const words = ["stagefit", "train", "--from", pageData.runPath, "--run", runPath, "--set", `data.corrections=${value}`];
  getElement("command").textContent = words.map(quoteShellWord).join(" ");
}

function formatLocalTimestamp() {
  const now = new Date();
  const localTime = new Date(now - now.getTimezoneOffset() * 60_000);
  return localTime.toISOString().slice(0, 23).replace(/[T:.]/g, "-");
}

function exportDecisions() {
  const text = formatCorrectionsCsv();
  if (storage.lastExport.run !== pageData.nextRunPath) storage.lastExport = {run: pageData.nextRunPath, count: 0};
  if (storage.lastExport.text !== text) storage.lastExport = {...storage.lastExport, text, count: storage.lastExport.count + 1};
  writeStorage();
  const fileName = `corrections-${formatLocalTimestamp()}.csv`;
  createElement("a", {href: URL.createObjectURL(new Blob([text], {type: "text/csv"})), download: fileName}).click();
  getElement("decision-count").textContent = formatCount(state.decisions.size, "decision");
  getElement("file-name").textContent = fileName;
  const newClasses = listClasses().filter(name => !pageData.classes.includes(name));
  getElement("new-classes").textContent = newClasses.length ? `New classes: ${newClasses.join(", ")}.` : "";
  getElement("download-directory").value = storage.downloadDirectory;
  getElement("copy").textContent = "Copy the command";
  renderTrainCommand();
  getElement("export-dialog").showModal();
}

function updateDownloadDirectory(event) {
  storage.downloadDirectory = event.target.value.trim();
  writeStorage();
  renderTrainCommand();
}

async function copyTrainCommand() {
  await navigator.clipboard.writeText(getElement("command").textContent);
  getElement("copy").textContent = "Copied";
}

// ---- Startup ----

startPage({
  listClasses: () => [...pageData.classes, ...[...state.decisions.values()].flatMap(getClassNames)],
  listValues: () => pageData.valueRange,
  canUndo: () => storage.history.length > 0,
  finishQueue: () => selectUndecided(),
  recordDecisions,
  undoDecision,
  renderExtras,
});
getElement("clear").onclick = clearDecisions;
getElement("save").onclick = () => keepEditAnd(() => {
  renderPage();
  exportDecisions();
});
getElement("copy").onclick = copyTrainCommand;
getElement("download-directory").oninput = updateDownloadDirectory;
window.onstorage = () => {  // another tab has changed the decisions
  const wasUndecided = getSelectedItems().every(isUndecided);
  readStorage();
  if (wasUndecided && !getSelectedItems().every(isUndecided)) selectUndecided(state.selection[0]);
  else renderPage();
};
readStorage();
for (const queue of pageData.queues) {
  const title = `${queue.title} (${formatInteger(queue.items.length)})`;
  getElement("tabs").append(createButton(() => keepEditAnd(() => selectQueue(queue)), title));
}
selectQueue(pageData.queues[0]);
