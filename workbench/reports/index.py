"""Write index.html, which lists every report page in a folder."""

from html import escape
from pathlib import Path
from urllib.parse import quote

from bs4 import BeautifulSoup

from workbench.core.errors import warn
from workbench.core.files import atomic_file, reading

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
