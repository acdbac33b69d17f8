"""A MkDocs hook that lays the site out like the repository, so that one link works in both.

It adds whatever the pages link to outside `docs/`: READMEs as pages, and source files as listings.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[2]
_RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")
_LISTED = ("", ".fbs", ".py", ".toml")


class _Listing(File):
    """A source file, shown as a page."""

    def is_documentation_page(self) -> bool:
        return True


def on_files(files: Files, config: MkDocsConfig) -> Files:
    site = Files([file for file in files if file.src_dir != config.docs_dir])
    own = [file for file in files.documentation_pages() if file.src_dir == config.docs_dir]
    waiting = ["README.md", *(f"docs/{file.src_uri}" for file in own)]
    while waiting:
        path = waiting.pop()
        # MkDocs itself reports a link that leads to no file.
        if site.get_file_from_path(path) or not (ROOT / path).is_file():
            continue
        site.append(file := _file(path, config))
        if path.endswith(".md"):
            folder = posixpath.dirname(path)
            for link in _RELATIVE_LINK.findall(file.content_string):
                waiting.append(posixpath.normpath(posixpath.join(folder, link)))
    return site


def _file(path: str, config: MkDocsConfig) -> File:
    source = ROOT / path
    if source.suffix not in _LISTED:
        return File(path, str(ROOT), config.site_dir, config.use_directory_urls)
    text = f"# `{path}`\n\n````{source.suffix[1:]}\n{source.read_text('utf-8')}````\n"
    listing = _Listing.generated(config, path, content=text, inclusion=InclusionLevel.NOT_IN_NAV)
    listing.dest_uri = f"{path}.html"
    return listing
