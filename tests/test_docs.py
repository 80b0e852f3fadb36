"""The manual's links lead somewhere, and the README's ticks name tests."""

import re

import pytest

from tests.support.paths import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("ascend_zoo/**/*.md")])


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_each_tick_names_a_test():
    text = (ROOT / "README.md").read_text()
    named = {label: place for label, *place in re.findall(r'^\[(.+)\]: (\S+) "(\w+)"$', text, re.MULTILINE)}
    ticks = re.findall(r"\[✓\]\[(.+?)\]", text)
    assert len(ticks) == text.count("✓") and set(ticks) == set(named)
    for path, test in named.values():
        assert f"\ndef {test}(" in (ROOT / path).read_text(), (path, test)
