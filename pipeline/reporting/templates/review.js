"use strict";
// The cards, toolbar, class picker and keys that the review page and the labelling app share.
// The script that follows this one stores the decisions. It calls `startPage` with an object that has:
//   listClasses(), listValues(), canUndo(), undoDecision(),
//   recordDecisions(entries), where an entry is [item, label]. It updates `state.decisions`, and returns whether it did.
//   finishQueue(), for when the user moves past the last item, and renderExtras().

const CARD_BATCH_SIZE = 60;
const MAX_MATCH_COUNT = 200;
const DIGIT_KEY_COUNT = 9;
const DOUBLE_TAP_MILLISECONDS = 350;
const RANGE_MARGIN = 0.25;  // of the width of the known values' range

const getElement = id => document.getElementById(id);
const pageData = JSON.parse(getElement("page-data").textContent);

// ---- Labels ----

const task = {
  single: {
    splitLabel: label => [label],
  },
  multi: {
    isMultiLabel: true,
    splitLabel: label => label ? label.split(pageData.labelSeparator) : [],
  },
  number: {
    isNumeric: true,
    splitLabel: () => [],
  },
}[pageData.task];

const getClassNames = label => label === null || label === pageData.excludeLabel ? [] : task.splitLabel(label);
const formatLabel = label => task.isNumeric ? label : getClassNames(label).join(", ") || "no label";
const formatInteger = count => count.toLocaleString("en");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

// ---- State ----

let backend = null;
const state = {
  decisions: new Map(),  // path to label
  queue: {items: []},  // with `isBatch`, its undecided items are selected together
  selection: [],  // the indices of the items that the next decision applies to
  isSelectionImplicit: false,  // whether it is the rest of a batch, and not the user's choice
  drafts: new Map(),  // multi-label only: path to a label that is being edited
  isZoomed: false,
  isBusy: false,
  lastTapTime: -Infinity,
  hasScrolledToSelection: false,
};

const getSelectedItems = () => state.selection.map(index => state.queue.items[index]);
const getCurrentItem = () => getSelectedItems()[0];
const isUndecided = item => !state.decisions.has(item.path);
const listUndecidedIndices = () => state.queue.items.flatMap((item, index) => isUndecided(item) ? [index] : []);

/** Multi-label only: return the label that the class buttons show, which Accept records. */
function getEditedLabel(item) {
  if (state.drafts.has(item.path)) return state.drafts.get(item.path);
  const decision = state.decisions.get(item.path);
  if (decision !== undefined && decision !== pageData.excludeLabel) return decision;
  return item.suggestedLabel ?? item.label ?? "";
}

function getAcceptedLabel(item) {
  return task.isMultiLabel ? getEditedLabel(item) : item.suggestedLabel;
}

function listClasses() {
  return [...new Set([...backend.listClasses(), ...[...state.drafts.values()].flatMap(getClassNames)])];
}

// ---- Rendering ----

const cardGrid = getElement("cards");

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);  // strings become text nodes, never markup
  return element;
}

const createButton = (onclick, ...children) => createElement("button", {type: "button", onclick}, ...children);
const createDiv = (className, ...children) => createElement("div", {className}, ...children);

/** Replacing an equal button between its press and its release would lose the click. */
function replaceChangedChildren(parent, children) {
  if (children.map(child => child.outerHTML).join("") !== parent.innerHTML) parent.replaceChildren(...children);
}

function createLabelLine(title, label, suffix = "") {
  const titleElement = createElement("span", {className: "label-title"}, title);
  return createDiv("label-line", titleElement, createElement("strong", {}, formatLabel(label)), suffix);
}

function createCard(item, imageUrl = item.thumbnailUrl) {
  const image = imageUrl
    ? createElement("img", {src: imageUrl, alt: item.displayName, draggable: false})
    : createDiv("missing muted", "The file is missing or unreadable.");
  const caption = createElement("figcaption", {}, createDiv("decision"));
  if (item.label !== null) caption.append(createLabelLine("Label: ", item.label));
  if (item.suggestedLabel !== null) {
    caption.append(createLabelLine("Suggested: ", item.suggestedLabel, item.confidenceText && ` ${item.confidenceText}`));
  }
  caption.append(createDiv("note", item.note), createDiv("path", item.displayName));
  const card = createElement("figure", {}, createDiv("frame", image), caption);
  renderDecision(card, item);
  return card;
}

function formatDecision(decision, item) {
  if (decision === undefined) return "";
  if (decision === pageData.excludeLabel) return "Excluded";
  return `${decision === item.label ? "Kept" : "Now"}: ${formatLabel(decision)}`;
}

function renderDecision(card, item) {
  const decision = state.decisions.get(item.path);
  const badge = card.querySelector(".decision");
  const text = formatDecision(decision, item);
  if (badge.textContent !== text) badge.textContent = text;
  card.classList.toggle("excluded", decision === pageData.excludeLabel);
}

/** Append cards until the grid has `cardCount`, or the queue ends. */
function appendCards(cardCount) {
  const endIndex = Math.min(cardCount, state.queue.items.length);
  for (let index = cardGrid.children.length; index < endIndex; index++) {
    const card = createCard(state.queue.items[index]);
    card.onclick = () => keepEditAnd(() => handleCardClick(index));
    cardGrid.append(card);
  }
}

function getSelectedClasses(item) {
  return getClassNames(task.isMultiLabel ? getEditedLabel(item) : state.decisions.get(item.path) ?? null);
}

/** A few classes keep fixed digit keys. Among many, the keys go to the likely classes of `item`, if it has any. */
function listOfferedClasses(item) {
  const classes = listClasses();
  if (classes.length <= DIGIT_KEY_COUNT) return classes;
  if (!item) return [];
  if (item.suggestedLabel === null) return classes.slice(0, MAX_MATCH_COUNT);
  const labelClasses = [item.suggestedLabel, item.label].flatMap(getClassNames);
  return [...new Set([...labelClasses, ...item.topClasses, ...getSelectedClasses(item)])];
}

function renderClassButtons(item) {
  const buttons = (task.isNumeric ? [] : listOfferedClasses(item)).map((className, index) => {
    const onClick = task.isMultiLabel ? () => toggleClass(className) : guardTap(() => decide(() => className));
    const button = createButton(onClick, className);
    if (index < DIGIT_KEY_COUNT) {
      button.prepend(createElement("kbd", {}, index + 1));
      button.dataset.key = index + 1;
    }
    button.disabled = !item;
    button.setAttribute("aria-pressed", Boolean(item) && getSelectedClasses(item).includes(className));
    return button;
  });
  replaceChangedChildren(getElement("choices"), buttons);
  getElement("choices").hidden = !buttons.length;
}

/** Buttons are disabled and never hidden, so that each keeps its position. */
function renderToolbar(item) {
  const items = getSelectedItems();
  for (const id of ["relabel", "new-class", "exclude", "zoom", "next"]) getElement(id).disabled = !item;
  getElement("accept").disabled = !item || items.some(selected => getAcceptedLabel(selected) === null);
  getElement("keep").disabled = !item || item.label === null || state.drafts.has(item.path);
  getElement("new-class").disabled ||= Boolean(task.isNumeric);
  getElement("undo").disabled = !backend.canUndo() && !state.drafts.size;
  getElement("zoom").setAttribute("aria-pressed", state.isZoomed);
}

function renderZoomView(item) {
  const zoomView = getElement("zoom-view");
  zoomView.hidden = !item || !state.isZoomed;
  if (zoomView.hidden) {
    zoomView.item = null;
  } else if (zoomView.item === item) {
    renderDecision(zoomView.firstChild, item);
  } else {
    const card = createCard(item, item.largeUrl ?? item.thumbnailUrl);
    if (item.fileUrl) {
      card.querySelector(".path").append(" ", createElement("a", {href: item.fileUrl, target: "_blank"}, "Open the file"));
    }
    card.querySelector(".path").append(" · Tap the image to magnify it.");
    card.firstChild.onclick = toggleMagnification;
    zoomView.item = item;
    zoomView.replaceChildren(card);
  }
}

/** Magnify around the pointer. The frame then scrolls. */
function toggleMagnification(event) {
  const frame = event.currentTarget;
  const box = frame.getBoundingClientRect();
  frame.classList.toggle("magnified");
  frame.scrollLeft = (event.clientX - box.left) / box.width * (frame.scrollWidth - box.width);
  frame.scrollTop = (event.clientY - box.top) / box.height * (frame.scrollHeight - box.height);
}

function renderPage() {
  const item = getCurrentItem();
  [...cardGrid.children].forEach((card, index) => {
    renderDecision(card, state.queue.items[index]);
    card.ariaCurrent = state.selection.includes(index) ? "true" : null;
  });
  renderClassButtons(item);
  renderToolbar(item);
  renderZoomView(item);
  backend.renderExtras();
}

function markPressedButton(container, pressedIndex) {
  [...container.children].forEach((button, index) => button.setAttribute("aria-pressed", index === pressedIndex));
}

// ---- Selection ----

function setSelection(indices, {scroll = true, isImplicit = false} = {}) {
  state.selection = indices;
  state.isSelectionImplicit = isImplicit;
  state.hasScrolledToSelection = false;
  if (indices.length !== 1) state.isZoomed = false;
  appendCards((indices.at(-1) ?? 0) + CARD_BATCH_SIZE);
  renderPage();
  if (scroll) scrollToSelection();
}

function scrollToSelection() {
  updateToolbarHeight();
  for (const index of [state.selection.at(-1), state.selection[0]]) {
    cardGrid.children[index]?.scrollIntoView({block: "nearest"});
  }
}

function selectItem(index) {
  if (state.queue.items.length) setSelection([Math.max(0, Math.min(index, state.queue.items.length - 1))]);
}

/** Select the rest of a batch, or else the next undecided item from `startIndex`. A decided item is never selected. */
function selectUndecided(startIndex = 0, {scroll = true} = {}) {
  const indices = listUndecidedIndices();
  if (state.queue.isBatch && !state.isZoomed) {
    setSelection(indices, {scroll, isImplicit: true});
  } else {
    const nextIndex = indices.find(index => index >= startIndex) ?? indices[0];
    setSelection(nextIndex === undefined ? [] : [nextIndex], {scroll});
  }
}

function showQueue(queue) {
  state.queue = queue;
  cardGrid.replaceChildren();
  cardGrid.classList.toggle("batch", Boolean(queue.isBatch));
  getElement("description").textContent = queue.description;
  selectUndecided(0, {scroll: listUndecidedIndices()[0] > 0});
}

function handleCardClick(index) {
  const isSelected = state.selection.includes(index);
  if (!state.queue.isBatch) {
    if (isSelected) toggleZoom();
    else selectItem(index);
  } else if (state.isSelectionImplicit) {
    selectItem(index);
  } else {
    const indices = isSelected ? state.selection.filter(other => other !== index) : [...state.selection, index];
    if (indices.length) setSelection(indices.sort((a, b) => a - b), {scroll: false});
    else selectUndecided();
  }
}

function toggleZoom() {
  state.isZoomed = !state.isZoomed;
  if (state.isZoomed || !state.queue.isBatch) setSelection(state.selection.slice(0, 1));
  else selectUndecided();
}

function isCardVisible(index) {
  const box = cardGrid.children[index].firstChild.getBoundingClientRect();
  const middle = (box.top + box.bottom) / 2;
  return middle > 0 && middle < getElement("toolbar").getBoundingClientRect().top;
}

/** Return whether the selection is in view, and else scroll to it. One taller than the window passes the second time. */
function requireVisibleSelection() {
  if (state.isZoomed || state.selection.every(isCardVisible)) return true;
  if (state.hasScrolledToSelection && state.selection.some(isCardVisible)) return true;
  scrollToSelection();
  state.hasScrolledToSelection = !state.selection.every(isCardVisible);
  return false;
}

// ---- Decisions ----

/** Return a click handler that ignores the second tap of a double tap, which would decide an image not yet seen. */
function guardTap(action) {
  return event => {
    if (event.detail) {  // 0 for a key
      const isDoubleTap = event.timeStamp - state.lastTapTime < DOUBLE_TAP_MILLISECONDS;
      state.lastTapTime = event.timeStamp;
      if (isDoubleTap) return;
      event.currentTarget.blur();  // or Enter would repeat it
    }
    action();
  };
}

/** Run `action`, and ignore other decisions until it ends. */
async function runExclusively(action) {
  if (state.isBusy) return;
  state.isBusy = true;
  cardGrid.ariaBusy = "true";
  try {
    await action();
  } finally {
    state.isBusy = false;
    cardGrid.ariaBusy = null;
  }
}

/** Give each selected item the label `getLabel(item)`, and move on. */
function decide(getLabel) {
  if (!state.selection.length || !requireVisibleSelection()) return;
  return runExclusively(async () => {
    const items = getSelectedItems();
    const nextIndex = state.selection.at(-1) + 1;
    if (!await backend.recordDecisions(items.map(item => [item, getLabel(item)]))) return;
    for (const item of items) state.drafts.delete(item.path);
    selectUndecided(nextIndex);
    if (!state.selection.length) await backend.finishQueue();
  });
}

/** Move on. An edit is recorded, and an untouched item stays undecided. */
function moveToNext() {
  if (state.drafts.has(getCurrentItem().path)) return decide(getEditedLabel);
  const nextIndex = state.selection.at(-1) + 1;
  if (state.isSelectionImplicit || nextIndex === state.queue.items.length) return runExclusively(backend.finishQueue);
  selectItem(nextIndex);
}

/** Multi-label only: switch a class of the current item on or off. */
function toggleClass(className, {keepsOn = false} = {}) {
  if (!requireVisibleSelection()) return;
  const item = getCurrentItem();
  const classNames = new Set(getSelectedClasses(item));
  if (keepsOn || !classNames.delete(className)) classNames.add(className);
  state.drafts.set(item.path, [...classNames].sort().join(pageData.labelSeparator));
  renderPage();
}

/** Leave the current item by `move`, after recording its edit. */
function keepEditAnd(move) {
  const item = getCurrentItem();
  if (!state.drafts.has(item?.path)) return move();
  return runExclusively(async () => {
    if (!await backend.recordDecisions([[item, getEditedLabel(item)]])) return;
    state.drafts.delete(item.path);
    await move();
  });
}

function undoLastAction() {
  if (state.drafts.delete(getCurrentItem()?.path)) renderPage();
  else runExclusively(backend.undoDecision);
}

// ---- Class picker: finds a class by the words of its name, or takes a new class name or a number ----

const NUMBER_PATTERN = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const picker = {prefersNewClass: false, highlightedIndex: -1};
const foldName = name => name.normalize("NFC").trim().toLowerCase();

function openPicker({prefersNewClass}) {
  if (state.isBusy || !requireVisibleSelection()) return;
  picker.prefersNewClass = prefersNewClass || !listClasses().length;
  const classPrompt = picker.prefersNewClass ? "The name of the new class" : "Find the class";
  getElement("prompt").textContent = task.isNumeric ? "Its value" : classPrompt;
  getElement("query").value = "";
  renderPicker();
  getElement("picker").showModal();
}

/** An option with `needsConfirmation` is never preselected, so Enter alone cannot choose it. */
function listNumberOptions(query) {
  const number = Number(query);
  if (!NUMBER_PATTERN.test(query) || !Number.isFinite(number)) {
    return {options: [], hint: "Type a number, with a point for decimals, such as 2.5."};
  }
  const values = backend.listValues();
  const low = values.reduce((a, b) => Math.min(a, b), Infinity);
  const high = values.reduce((a, b) => Math.max(a, b), -Infinity);
  const margin = RANGE_MARGIN * (high - low);
  if (low < high && (number < low - margin || number > high + margin)) {
    const option = {value: String(number), text: `Set it to ${number} anyway`, needsConfirmation: true};
    return {options: [option], hint: `${number} is far outside the other values, which lie from ${low} to ${high}.`};
  }
  return {options: [{value: String(number), text: `Set it to ${number}`}], hint: ""};
}

function listClassOptions(query) {
  const classes = listClasses();
  const foldedQuery = foldName(query);
  const words = foldedQuery.split(/[\s_]+/);
  // Training rejects classes that differ only in letter case, unless they are single letters.
  const exactMatch = classes.find(name => name === query)
    ?? classes.find(name => query.length > 1 && foldName(name) === foldedQuery);
  const isPrefixMatch = name => foldName(name).startsWith(foldedQuery);
  const partialMatches = classes
    .filter(name => name !== exactMatch && words.every(word => foldName(name).includes(word)))
    .sort((a, b) => isPrefixMatch(b) - isPrefixMatch(a));
  const names = partialMatches.slice(0, MAX_MATCH_COUNT);
  if (exactMatch) names.unshift(exactMatch);
  const options = names.map(name => ({value: name, text: name}));

  if (foldedQuery === pageData.excludeLabel) {
    return {options, hint: "That name is reserved. Use Exclude to leave an image out."};
  }
  if (task.isMultiLabel && query.includes(pageData.labelSeparator)) {
    return {options, hint: `A name cannot hold "${pageData.labelSeparator}". Add one label at a time.`};
  }
  if (query && !exactMatch) {
    const newClassOption = {value: query, text: `New class: ${query}`, needsConfirmation: !picker.prefersNewClass};
    if (picker.prefersNewClass) options.unshift(newClassOption);
    else options.push(newClassOption);
    if (!names.length && !picker.prefersNewClass) return {options, hint: "No class matches."};
  }
  const omittedCount = partialMatches.length - MAX_MATCH_COUNT;
  return {options, hint: omittedCount > 0 ? `${formatInteger(omittedCount)} more match. Type more of the name.` : ""};
}

function renderPicker() {
  const query = getElement("query").value.normalize("NFC").trim();
  const {options, hint} = task.isNumeric ? listNumberOptions(query) : listClassOptions(query);
  getElement("hint").textContent = hint;
  getElement("matches").replaceChildren(...options.map(({value, text}) => createButton(event => pickValue(value, event), text)));
  highlightOption(query && !options[0]?.needsConfirmation ? 0 : -1);
}

function highlightOption(index) {
  const matches = getElement("matches");
  picker.highlightedIndex = Math.min(index, matches.children.length - 1);
  markPressedButton(matches, picker.highlightedIndex);
  matches.children[picker.highlightedIndex]?.scrollIntoView({block: "nearest"});
}

function pickValue(value, event) {
  getElement("picker").close();
  document.activeElement.blur();
  if (event.detail) state.lastTapTime = event.timeStamp;  // a second tap would land on the toolbar
  if (!state.selection.length) return;  // another tab has decided them meanwhile
  if (task.isMultiLabel) toggleClass(value, {keepsOn: true});
  else decide(() => value);
}

function submitPicker(event) {
  event.preventDefault();
  getElement("matches").children[picker.highlightedIndex]?.click();
}

// ---- Keyboard ----

const CONTROL_KEY_SHORTCUTS = {z: "u", s: "s"};

function getColumnCount() {
  return state.isZoomed ? 1 : getComputedStyle(cardGrid).gridTemplateColumns.split(" ").length;
}

/** Return how many items `key` moves the selection by, or 0 if it is not an arrow key. */
function getArrowOffset(key) {
  switch (key) {
    case "arrowright": return 1;
    case "arrowleft": return -1;
    case "arrowdown": return getColumnCount();
    case "arrowup": return -getColumnCount();
    default: return 0;
  }
}

function moveSelection(offset) {
  if (state.isSelectionImplicit || !state.selection.length) {
    selectItem(state.selection.at(offset > 0 ? 0 : -1) ?? (offset > 0 ? 0 : Infinity));
  } else {
    selectItem(state.selection[0] + offset);
  }
}

function handlePageKey(event) {
  // Auto-repeat must not press a focused button, which would decide images that the user has not seen.
  if (event.repeat && event.key === "Enter") event.preventDefault();
  if (document.querySelector("dialog[open]") || event.altKey || event.target.matches("input, select")) return;
  const key = event.ctrlKey || event.metaKey ? CONTROL_KEY_SHORTCUTS[event.key] : event.key.toLowerCase();
  const offset = getArrowOffset(key);
  if (offset) {
    keepEditAnd(() => moveSelection(offset));
  } else if (key === "escape") {
    if (state.isZoomed) toggleZoom();
    else if (state.queue.isBatch) selectUndecided();
  } else {
    const buttons = [...getElement("toolbar").querySelectorAll("[data-key]")];
    const button = buttons.find(candidate => candidate.dataset.key === key);
    if (!button) return;
    if (!event.repeat) button.click();
  }
  event.preventDefault();
}

function handlePickerKey(event) {
  const offset = {ArrowDown: 1, ArrowUp: -1}[event.key];
  if (!offset) return;
  event.preventDefault();
  highlightOption(Math.max(0, picker.highlightedIndex + offset));
}

// ---- Startup ----

function bindEvents() {
  const clickHandlers = {
    accept: guardTap(() => decide(getAcceptedLabel)),
    keep: guardTap(() => decide(item => item.label)),
    exclude: guardTap(() => decide(() => pageData.excludeLabel)),
    next: guardTap(moveToNext),
    relabel: () => openPicker({prefersNewClass: false}),
    "new-class": () => openPicker({prefersNewClass: true}),
    undo: undoLastAction,
    zoom: toggleZoom,
  };
  for (const [id, handler] of Object.entries(clickHandlers)) getElement(id).onclick = handler;
  for (const button of document.querySelectorAll(".close")) button.onclick = () => button.closest("dialog").close();
  getElement("query").oninput = renderPicker;
  getElement("picker").onsubmit = submitPicker;
  getElement("picker").onkeydown = handlePickerKey;
  document.onkeydown = handlePageKey;
  window.onbeforeunload = event => {
    if (state.drafts.size) event.preventDefault();
  };
}

function updateToolbarHeight() {
  document.body.style.setProperty("--toolbar-height", `${getElement("toolbar").offsetHeight}px`);
}

function appendCardsOnScroll() {
  const footer = getElement("footer");
  const observer = new IntersectionObserver(entries => {
    if (!entries.at(-1).isIntersecting || cardGrid.children.length === state.queue.items.length) return;
    appendCards(cardGrid.children.length + CARD_BATCH_SIZE);
    // Observing again repeats the callback if the footer is still visible.
    observer.unobserve(footer);
    observer.observe(footer);
  }, {rootMargin: "800px"});
  observer.observe(footer);
}

function startPage(pageBackend) {
  backend = pageBackend;
  bindEvents();
  new ResizeObserver(updateToolbarHeight).observe(getElement("toolbar"));
  appendCardsOnScroll();
}
