"""Render a notebook as one self-contained HTML page."""

import base64
import mimetypes
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from bs4 import BeautifulSoup
from nbconvert.preprocessors import TagRemovePreprocessor

from workbench.core.files import MAX_TEXT_BYTES, read_bytes
from workbench.reports.formulas import FormulaExporter
from workbench.reports.index import GENERATOR, INDEX
from workbench.reports.running import strip_widgets

# The stock page fetches its script loader, MathJax and Mermaid from the web. It also takes the
# `alt` of no picture, and then complains of each.
_TEMPLATE = (
    '{% extends "lab/index.html.j2" %}{% block html_head_js %}{% endblock %}'
    "{% block html_head_js_mathjax %}{% endblock %}{% block html_head_js_mermaidjs %}{% endblock %}"
    "{% block data_png scoped %}"
    """{{ super() | replace('<img', '<img alt="' ~ (output.metadata.alt | escape) ~ '"') }}"""
    "{% endblock %}"
    '{% block data_latex scoped %}<div class="jp-RenderedLatex jp-OutputArea-output">'
    "{{ output.data['text/latex'] | markdown2html }}</div>{% endblock %}"
)
NEEDS_KERNEL = "needs-kernel"  # the tag of a cell that tells how to use controls
_WORD = re.compile(r"[^\W\d_]{2}")


def render(
    notebook: Any, path: Path, folder: Path, pages: Collection[str], *, code: bool, note: str
) -> str:
    """Return the HTML of a page in `folder`, which may link to `pages`. `note` goes at its top."""
    strip_widgets(notebook)
    TagRemovePreprocessor(remove_cell_tags=[NEEDS_KERNEL]).preprocess(notebook, {})
    _describe_pictures(notebook)
    if not code:
        _label_numbers(notebook)
    # Its `embed_images` would close each <details> before the answer that belongs inside.
    exporter = FormulaExporter(
        raw_template=_TEMPLATE,
        exclude_input=not code,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
    markup, _ = exporter.from_notebook_node(notebook, {"metadata": {"name": path.stem}})
    page = BeautifulSoup(markup, "html.parser")
    _embed_images(page, notebook, path.parent)
    _fix_links(page, folder, pages)
    _add_header(page, path.stem, note)
    return str(page)


def _describe_pictures(notebook: Any) -> None:
    """Set each picture's alt text: its cell's `alt`, else its own, else its section's title."""
    section = "this notebook"
    for cell in notebook.cells:
        if cell.cell_type == "markdown" and (found := re.findall("^#+ (.+)", cell.source, re.M)):
            section = f"the section “{found[-1]}”"
        for output in cell.get("outputs", ()):
            if "image/png" in output.get("data", {}):
                own = output.metadata.get("image/png", {}).get("alt") or output.metadata.get("alt")
                output.metadata.alt = cell.metadata.get("alt") or own or f"A figure of {section}"


def _label_numbers(notebook: Any) -> None:
    """Put the line of code above each result that is only numbers, for pages without code."""
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            data = output.get("data", {})
            holder, key = (data, "text/plain") if set(data) == {"text/plain"} else (output, "text")
            text = holder.get(key, "")
            if text.strip() and not _WORD.search(
                re.sub(r"np\.\w+|tensor|array|True|False", "", text)
            ):
                lines = cell.source.strip().splitlines() or [""]
                line = next((x for x in lines[::-1] if "print(" in x and key == "text"), lines[-1])
                holder[key] = f"{line.strip()}\n{text}"


def _embed_images(page: BeautifulSoup, notebook: Any, folder: Path) -> None:
    attached = {
        f"attachment:{name}": f"data:{kind};base64,{data}"
        for cell in notebook.cells
        for name, bundle in cell.get("attachments", {}).items()
        for kind, data in bundle.items()
    }
    for image in page.select("img[src]:not([src^='data:'])"):
        source = unquote(str(image["src"]))
        kind = mimetypes.guess_type(source)[0] or ""
        if source in attached:
            image["src"] = attached[source]
        elif kind.startswith("image/") and os.path.isfile(folder / source):  # noqa: PTH113 (never raises)
            data = base64.b64encode(read_bytes(folder / source, MAX_TEXT_BYTES)).decode()
            image["src"] = f"data:{kind};base64,{data}"


def _fix_links(page: BeautifulSoup, folder: Path, pages: Collection[str]) -> None:
    """Point links to notebooks at their pages, and turn dead links into plain text."""
    for link in page.select("a[href]"):
        address = str(link["href"])
        if re.match(r"[a-zA-Z][\w+.-]*:|//|#|$", address):
            continue
        parts = urlsplit(address)
        target = Path(unquote(parts.path))
        if target.suffix == ".ipynb" and (name := f"{target.stem}.html") in pages:
            link["href"] = quote(name) + f"#{parts.fragment}" * bool(parts.fragment)
        elif str(target) not in pages and not os.path.exists(folder / target):  # noqa: PTH110
            link.unwrap()


def _add_header(page: BeautifulSoup, name: str, note: str) -> None:
    """Add the navigation bar, and the title and summary that the index reads."""
    assert page.head and page.title and page.body
    heading, opening = page.select_one("h1"), page.select_one(".jp-RenderedMarkdown p")
    page.title.string = heading.get_text().removesuffix("¶") if heading else name
    summary = " ".join(opening.get_text().split()) if opening else ""
    for key, content in (("description", summary), ("generator", GENERATOR)):
        page.title.insert_after(page.new_tag("meta", attrs={"name": key, "content": content}))
    bar = page.new_tag("nav", attrs={"class": "jp-RenderedHTMLCommon", "style": "padding:0 1.5em"})
    bar.extend([page.new_tag("a", href=INDEX, string="All pages"), f" · {note}" * bool(note)])
    page.body.insert(0, bar)
