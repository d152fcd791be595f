"""What MkDocs needs to make a site of pages that are written to be read in the repository."""

import json
import os
import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
NOTEBOOK = DOCS / "notebook.ipynb"
# The site's pages that are not Markdown files in docs/, and their sources.
SOURCES = {
    "changelog.md": ROOT / "CHANGELOG.md",
    "contributing.md": ROOT / "CONTRIBUTING.md",
    "recipe.md": ROOT / "recipes/dcase2024_pmam/README.md",
    "notebook.md": NOTEBOOK,
}
PAGES = {source: page for page, source in SOURCES.items()} | {ROOT / "README.md": "index.md"}

API_ITEM = re.compile(r"^- \[`(?P<name>[\w.]+)`\]\(.+\)$", re.MULTILINE)
RELATIVE_LINK = re.compile(r"\[(?P<text>[^\[\]]+)\]\((?P<path>[\w./-]+)(?P<anchor>#[^)]*)?\)")
EXAMPLE = re.compile(r"^Example:\n(?P<code>(?:    .*\n?)+)", re.MULTILINE)


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the pages of `SOURCES`."""
    for page, source in SOURCES.items():
        text = source.read_text(encoding="utf-8")
        files.append(File.generated(config, page, content=_notebook_page(text) if source == NOTEBOOK else text))


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Ask for the API's docstrings, and point each link at the site's own page."""
    source = SOURCES.get(page.file.src_uri, DOCS / page.file.src_uri)
    if source == NOTEBOOK:  # its link to itself is the download
        return markdown
    if source.name == "api.md":
        markdown = API_ITEM.sub(_docstring_request, markdown)
    return RELATIVE_LINK.sub(lambda link: _site_link(link, source), markdown)


def _docstring_request(item: re.Match[str]) -> str:
    name = item["name"]
    # A function that has its module's name, as `pipeline.run` does, would be taken for the module.
    is_also_module = ROOT.joinpath(*name.split(".")).with_suffix(".py").exists()
    identifier = f"{name}.{name.rpartition('.')[2]}" if is_also_module else name
    label = name.removeprefix("pmam_plugin.")
    return f"::: {identifier}\n    options: {{heading: {name}, toc_label: {label}}}\n"


def _site_link(link: re.Match[str], source: Path) -> str:
    """The site has no source code, so a link to that becomes its path."""
    target = Path(os.path.normpath(source.parent / link["path"]))
    if not target.exists():
        raise PluginError(f"{source.relative_to(ROOT)} links to {link['path']}, which does not exist.")
    if target in PAGES or target.parent == DOCS:
        return f"[{link['text']}]({PAGES.get(target, target.name)}{link['anchor'] or ''})"
    return f"{link['text']} (`{target.relative_to(ROOT).as_posix()}`)"


def _notebook_page(notebook: str) -> str:
    parts = []
    for cell in json.loads(notebook)["cells"]:
        text = "".join(cell["source"])
        parts.append(f"```python\n{text}\n```" if cell["cell_type"] == "code" else text)
    parts.insert(1, f"[Download this notebook]({NOTEBOOK.name}).")
    return "\n\n".join(parts)


class FencedExamples(griffe.Extension):
    """Shows what a docstring has under `Example:` as code."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(r"Examples:\n    ```python\n\g<code>\n    ```\n", obj.docstring.value)
