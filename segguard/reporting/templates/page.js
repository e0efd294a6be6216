"use strict";
// Links and sortable tables.

// MLflow shows the page in a sandboxed frame, where no link can navigate.
if (window.self !== window.top) {
  for (const link of document.querySelectorAll("a")) {
    if (link.getAttribute("href").startsWith("#")) {
      link.addEventListener("click", (event) => {
        event.preventDefault();
        document.querySelector(link.getAttribute("href")).scrollIntoView();
      });
    } else {
      link.replaceWith(`${link.textContent}: ${link.getAttribute("href")}`);
    }
  }
}

function sortTable(header) {
  const table = header.closest("table");
  const direction = header.ariaSort === "ascending" ? -1 : 1;
  for (const otherHeader of table.querySelectorAll("th")) otherHeader.ariaSort = null;
  header.ariaSort = direction > 0 ? "ascending" : "descending";
  const collator = new Intl.Collator("en", { numeric: true });
  const entries = [...table.tBodies[0].rows].map((row) => ({ row, key: row.cells[header.cellIndex].textContent }));
  entries.sort((first, second) => direction * collator.compare(first.key, second.key));
  table.tBodies[0].replaceChildren(...entries.map((entry) => entry.row));
}

for (const header of document.querySelectorAll(".sortable th")) {
  const button = Object.assign(document.createElement("button"), { type: "button", textContent: header.textContent });
  button.addEventListener("click", () => sortTable(header));
  header.replaceChildren(button);
}

