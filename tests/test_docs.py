"""The Markdown pages agree with the recorded results and with each other."""

import re

import pytest

from benchmarks.publish import PAGES, render
from tests.support import ROOT


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_result_tables_match_the_recorded_results(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = page.read_text()
    text_without_model_rows = re.sub(r"(?m)^\| `?(plain|d|n)_(fc|cnn|attention).*\n", "", text)
    assert render(text_without_model_rows) == text


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_name_existing_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in list_anchors(target), f"{file}#{anchor}"


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
