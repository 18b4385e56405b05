"""docs/conformance.md points to tests, and must not outlive them."""

import re

from tests.support.processes import ROOT

PAGE = (ROOT / "docs/conformance.md").read_text(encoding="utf-8")


def test_every_test_that_the_page_names_exists():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGE))
    assert named
    assert named - set(re.findall(r"def (test_\w+)", sources)) == set()


def test_every_requirement_has_a_verdict_and_a_test_unless_it_is_not_met():
    rows = re.findall(r"^\| C(\d+) \|[^|]+\| (Yes|Partly|No)\b(.*)", PAGE, re.MULTILINE)
    assert [int(number) for number, _, _ in rows] == list(range(1, 16))
    assert all("`test_" in rest for _, verdict, rest in rows if verdict != "No")
