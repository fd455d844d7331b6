// Keys pressed inside an explorer are its own. JupyterLab would take `x` to cut the cell.

function keepKeys(explorer) {
  const saves = (event) => (event.ctrlKey || event.metaKey) && event.key.toLowerCase() === "s";
  const runs = (event) => event.shiftKey && event.key === "Enter";
  explorer.tabIndex = -1; // or a click on a picture would focus the cell
  explorer.onkeydown = (event) => event.stopPropagation();
  // These two are JupyterLab's. Text boxes stop every key, so they are passed on before they get there.
  const passOn = (event) => {
    if (!saves(event) && !runs(event)) return;
    event.stopImmediatePropagation();
    const cell = explorer.closest(".jp-Cell") ?? explorer.parentElement;
    if (runs(event)) cell.focus({ preventScroll: true });
    if (!cell.dispatchEvent(new KeyboardEvent("keydown", event))) event.preventDefault();
  };
  explorer.addEventListener("keydown", passOn, true);
}
