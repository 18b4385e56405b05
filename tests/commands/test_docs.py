import re
import subprocess
import sys

import pytest

import broker_sim
import dagwatch
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = [
    pytest.param(code, id=page.name)
    for page in PAGES
    for code in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    if "trio.run(" in code
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_a_program_in_the_docs_prints_what_its_comments_say_and_nothing_else(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == re.findall(r"print\(.*  # (.*)", code)


def test_every_public_name_is_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in (*dagwatch.__all__, *broker_sim.__all__) if name not in text] == []


def test_importing_loads_neither_the_websocket_wire_nor_the_command_line():
    heavy = "{'broker_sim', 'click', 'cramjam', 'msgpack', 'rich', 'trio_websocket'}"
    code = f"import sys, dagwatch; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
