"""The manual's links lead somewhere, and it names everything that is public."""

import re
from pathlib import Path

import pytest

import fused_wgrad as fw

ROOT = Path(__file__).resolve().parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MEASURED = ROOT / "docs" / "results"  # what is there depends on the suites that were run


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = (page.parent / path).resolve() if path else page
        if target.parent != MEASURED:
            assert target.exists(), path
            assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_reference_names_every_export():
    text = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in fw.__all__ if not re.search(rf"\bfw\.{name}\b", text)] == []
