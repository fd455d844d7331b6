// A view as a widget. Follows keys.js, and a script that defines `renderLive`.
// The page itself dims a picture that its controls have left behind: the kernel may be busy or gone.

function render({ model, el, host }) {
  const controls = new Map();
  let [sent, asked] = [0, 0];

  function dim() {
    const shown = model.get("shown");
    const moved = ([id, trait, value]) => controls.get(id) && controls.get(id).get(trait) !== value;
    el.classList.toggle("wb-stale", !shown || shown.controls.some(moved) || shown.answered < asked);
  }

  async function watch() {
    dim();
    for (const [id, trait] of model.get("shown")?.controls ?? []) {
      if (controls.has(id)) continue;
      controls.set(id, null);
      controls.set(id, await host.getModel(`anywidget:${id}`));
      controls.get(id).on(`change:${trait}`, dim);
      dim();
    }
  }

  // As a message, since a busy kernel hears only the first and the last change of a trait.
  function send(content) {
    sent = Math.max(sent + 1, Date.now());
    try {
      model.send({ ...content, at: sent });
    } catch {
      // The kernel is gone, and looking goes on without it.
    }
    return sent;
  }

  // Send what only the kernel can draw.
  function ask(content) {
    asked = send(content);
    dim();
  }

  const attached = new ResizeObserver(() => {
    const explorer = el.closest(".wb-explorer");
    if (!explorer) return;
    attached.disconnect();
    keepKeys(explorer);
  });
  attached.observe(el);
  model.on("change:shown", watch);
  watch();
  const close = renderLive({ model, el, send, ask });
  return () => {
    attached.disconnect();
    close();
  };
}

export default { render };
