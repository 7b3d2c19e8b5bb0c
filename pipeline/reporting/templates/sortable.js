"use strict";
const MISSING_VALUE = "-";

/** Sort by the column of `header`, numerically if all its values are numbers. Missing values come last. */
function sortTable(header) {
  const table = header.closest("table");
  const body = table.tBodies[0];
  const ascending = header.getAttribute("aria-sort") !== "ascending";
  const getText = row => {
    const cell = row.cells[header.cellIndex];
    return cell.dataset.value ?? cell.textContent.trim();
  };
  const getNumber = row => Number(getText(row).replace(/[,%]/g, ""));
  const rows = [...body.rows].filter(row => getText(row) !== MISSING_VALUE);
  const rowsWithoutValue = [...body.rows].filter(row => getText(row) === MISSING_VALUE);
  const isNumeric = rows.every(row => !Number.isNaN(getNumber(row)));
  const compareRows = (a, b) => isNumeric ? getNumber(a) - getNumber(b) : getText(a).localeCompare(getText(b));
  rows.sort((a, b) => ascending ? compareRows(a, b) : compareRows(b, a));
  body.append(...rows, ...rowsWithoutValue);
  for (const otherHeader of table.querySelectorAll("th")) otherHeader.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", ascending ? "ascending" : "descending");
}

for (const header of document.querySelectorAll("table.sortable th:not([data-unsortable])")) {
  const button = document.createElement("button");
  button.append(...header.childNodes);
  header.append(button);
  header.addEventListener("click", () => sortTable(header));
}
