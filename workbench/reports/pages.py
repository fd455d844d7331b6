"""Render a notebook as one self-contained HTML page, and list a folder's pages in an index."""

import base64
import mimetypes
import os
import re
from collections.abc import Collection
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from bs4 import BeautifulSoup
from nbconvert.preprocessors import TagRemovePreprocessor

from workbench.core.errors import warn
from workbench.core.files import MAX_TEXT_BYTES, atomic_file, read_bytes, reading
from workbench.reports.formulas import FormulaExporter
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
GENERATOR, INDEX = "workbench report", "index.html"
_HEAD_BYTES = 20_000
_OPENING = f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>Notebooks</title>
<meta name="generator" content="{GENERATOR} index">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>:root {{color-scheme: light dark}} dd {{margin: .2em 0 1.2em}} dt {{font-size: 1.15em}}
body {{font: 16px/1.5 system-ui, sans-serif; max-width: 48em; margin: 2em auto; padding: 0 1em}}
</style></head><body><h1>Notebooks</h1><dl>
"""


def render(
    notebook: Any, path: Path, folder: Path, pages: Collection[str], *, code: bool, note: str | None
) -> str:
    """Return the HTML of a page in `folder`, which may link to `pages`.

    A link to the index and the `note` go at its top, unless the note is None.
    """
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


def _add_header(page: BeautifulSoup, name: str, note: str | None) -> None:
    """Add the navigation bar, and the title and summary that the index reads."""
    assert page.head and page.title and page.body
    heading, opening = page.select_one("h1"), page.select_one(".jp-RenderedMarkdown p")
    page.title.string = heading.get_text().removesuffix("¶") if heading else name
    summary = " ".join(opening.get_text().split()) if opening else ""
    for key, content in (("description", summary), ("generator", GENERATOR)):
        page.title.insert_after(page.new_tag("meta", attrs={"name": key, "content": content}))
    if note is None:
        return
    bar = page.new_tag("nav", attrs={"class": "jp-RenderedHTMLCommon", "style": "padding:0 1.5em"})
    bar.extend([page.new_tag("a", href=INDEX, string="All pages"), f" · {note}" * bool(note)])
    page.body.insert(0, bar)


def _head(page: Path) -> dict[str, str]:
    if not page.is_file():
        return {}
    with reading(page) as reader:
        head = BeautifulSoup(reader.file.read(_HEAD_BYTES).decode(errors="replace"), "html.parser")
    found = {str(tag["name"]): str(tag["content"]) for tag in head.select("meta[name][content]")}
    return found | {"title": head.title.get_text() if head.title else page.stem}


def is_page(path: Path) -> bool:
    return _head(path).get("generator") == GENERATOR


def write_index(folder: Path) -> None:
    index = folder / INDEX
    if index.exists() and _head(index).get("generator") != f"{GENERATOR} index":
        warn(f"{index}: is not an index that a report made, so it is left as it is")
        return
    entries = []
    for page in filter(is_page, sorted(folder.glob("*.html"))):
        head = _head(page)
        link = f'<a href="{quote(page.name)}">{escape(head["title"])}</a>'
        entries.append(
            f"<dt>{link} <small>{escape(page.stem)}</small></dt>"
            f"<dd>{escape(head.get('description', ''))}</dd>\n"
        )
    with atomic_file(index) as file:
        file.write(f"{_OPENING}{''.join(entries)}</dl></body></html>\n".encode())
