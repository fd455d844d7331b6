// Runs in the copy of an explorer. The output before it is the widget, which dies with its kernel.

const saved = document.currentScript.parentElement;
const widget = saved
  .closest(".jp-OutputArea-child")
  ?.previousElementSibling?.querySelector(".jp-OutputArea-output");

keepKeys(saved);

function explainDeadWidget() {
  if (!widget.textContent.startsWith("Error displaying widget: model")) return;
  widget.textContent = "Run this cell to get its controls. Below is what it last showed.";
  widget.style.color = "var(--jp-content-font-color2)";
}

if (widget) {
  new MutationObserver(explainDeadWidget).observe(widget, { childList: true });
  explainDeadWidget();
}
