"""docs/conformance.md points to tests, and must not outlive them."""

import re

from tests.support.processes import ROOT

PAGE = (ROOT / "docs/conformance.md").read_text(encoding="utf-8")


def test_every_test_that_the_page_names_exists():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    named = set(re.findall(r"`(test_\w+)`", PAGE))
    assert named
    assert named - set(re.findall(r"def (test_\w+)", sources)) == set()


def test_every_requirement_has_a_verdict_and_a_test_and_the_count_is_right():
    rows = re.findall(r"^\| C(\d+) \|[^|]+\| (Yes|Departs)\b(.*)", PAGE, re.MULTILINE)
    assert [int(number) for number, _, _ in rows] == list(range(1, 16))
    assert all("`test_" in rest for _, _, rest in rows)
    met = sum(verdict == "Yes" for _, verdict, _ in rows)
    assert f"meets {met} of its 15" in PAGE
    assert f"the other {15 - met}" in PAGE
