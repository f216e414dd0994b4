"""Adapts the manual's links, which are written for a code host, to the site that MkDocs builds."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
ROOT_PAGES = "README.md", "CHANGELOG.md", "CONTRIBUTING.md"
LINK = re.compile(r"\[([^\]]*)\]\((?!https?:|#)([^)#]+)(#[^)]*)?\)")


def on_files(files, config):
    for name in ROOT_PAGES:
        files.append(File.generated(config, name, abs_src_path=str(ROOT / name)))
    return files


def on_page_markdown(markdown, page, config, files):
    folder = Path(page.file.abs_src_path).parent

    def adapt(link):
        text, path, anchor = link.groups("")
        target = (folder / path).resolve().relative_to(ROOT.resolve()).as_posix()
        if target in ROOT_PAGES or target.startswith("docs/"):
            return f"[{text}]({target.removeprefix('docs/')}{anchor})"
        return f"{text} (`{target}`)"  # The site has no source files, so say where the file is.

    return LINK.sub(adapt, markdown)
