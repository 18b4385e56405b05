"""What the programs say about themselves: help, versions and completion."""

import ast
import re
import shlex
import shutil
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

import dagwatch
from broker_sim._command import main as broker_sim_main
from dagwatch._cli import main
from dagwatch._cli.output import explain
from tests.support.processes import BIN, ROOT, environment

PROGRAMS = {"dagwatch": main, "broker-sim": broker_sim_main}
PAGES = [ROOT / "docs/command-line.md", *ROOT.glob("docs/commands/*.md")]
MANUAL = "".join(page.read_text(encoding="utf-8") for page in PAGES)


def walk(name, command):
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from walk(f"{name} {word}", child)


COMMANDS = dict(pair for program in PROGRAMS.items() for pair in walk(*program))


def parse(words):
    """Raises as the program would, and runs nothing. Returns the name of the command."""
    name, *rest = words
    # Click makes a command's help option only once, by the settings that it first inherits.
    program = click.Context(COMMANDS[name], **COMMANDS[name].context_settings)
    while isinstance(COMMANDS[name], click.Group):
        name = f"{name} {rest.pop(0)}"
    COMMANDS[name].make_context(name, rest, program).close()
    return name


@pytest.mark.parametrize("name", COMMANDS)
def test_the_help_of_a_command_has_examples_of_it_that_parse(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "orders.jsonl").touch()
    program, *words = name.split()
    shown = CliRunner().invoke(PROGRAMS[program], [*words, "--help"]).stdout
    examples = [line for line in shown.split("Examples:\n")[1].splitlines() if "eval" not in line]
    assert examples
    for example in examples:
        stages = [
            shlex.split(re.sub(r" [<>] \S+", "", s), comments=True) for s in example.split("|")
        ]
        ours = [parse(words) for words in stages if words[0] in PROGRAMS]
        assert any(command.startswith(name) for command in ours), example


@pytest.mark.parametrize("name", [n for n, c in COMMANDS.items() if not isinstance(c, click.Group)])
def test_every_option_is_explained_in_the_help_and_in_the_manual(name):
    for option in COMMANDS[name].params:
        if isinstance(option, click.Option):
            assert option.help, option.opts
            assert option.opts[0] in MANUAL
            assert (option.envvar or "") in MANUAL
    assert any("--json" in option.opts for option in COMMANDS[name].params)


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_tells_its_version(program):
    shown = CliRunner().invoke(PROGRAMS[program], "--version").stdout
    assert shown == f"{program}, version {dagwatch.__version__}\n"


# Each loads the completion as the manual says, and then asks it as the Tab key would.
ASK = {
    "bash": """
        COMP_WORDS=($LINE); COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _dagwatch_completion dagwatch; printf '%s\\n' "${COMPREPLY[@]}" """,
    "zsh": """
        _describe() { print -l -- ${completions_with_descriptions%%:*} }
        compadd() { print -l -- $completions }
        words=(${=LINE}); CURRENT=$#words; $_comps[dagwatch]; true""",
    "fish": """
        complete --do-complete $LINE | cut -f 1""",
}
SET_UP = {"zsh": "autoload compinit; compinit -D -u\n"}


@pytest.mark.parametrize("shell", ASK)
def test_a_shell_completes_commands_options_and_choices(shell, tmp_path):
    if shutil.which(shell) is None:
        pytest.skip(f"{shell} is not installed")
    (loading,) = re.findall(rf"^(.*_DAGWATCH_COMPLETE={shell}_source.*)$", MANUAL, re.MULTILINE)
    variables = environment(HOME=str(tmp_path))
    variables["PATH"] = f"{BIN}:{variables['PATH']}"
    for line, offered in [
        ("dagwatch topics sp", "split"),
        ("dagwatch lag t --config missing --to", "--token-file"),
        ("dagwatch consume t --mode s", "stream"),
    ]:
        script = SET_UP.get(shell, "") + loading + ASK[shell]
        done = subprocess.run(
            [shell, "-c", script], env=variables | {"LINE": line}, capture_output=True, text=True
        )
        assert (done.stdout.split(), done.stderr) == ([offered], "")


# The modules whose errors and events the commands show, other than those about wrong arguments.
SHOWN = [
    "_consume/assembly.py",
    "_consume/received_entry.py",
    "_consume/stream_assignment.py",
    "_net/auth/issuer_http.py",
    "_net/dial.py",
    "_protocol/encryption/__init__.py",
    "_protocol/entries.py",
    "_protocol/refusals.py",
    "_schemas/refusal.py",
    "_session/lookup.py",
    "_topic/dag_watch.py",
]


@pytest.mark.parametrize("path", SHOWN)
def test_no_remedy_asks_for_a_python_argument_at_a_shell(path):
    nodes = list(ast.walk(ast.parse((ROOT / "dagwatch" / path).read_text(encoding="utf-8"))))
    docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
    texts = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
    for text in (explain(each) for each in texts if isinstance(each, str) and " " in each):
        assert not re.search(r"\b[a-z_]+=|\bAdmin\.\w|\bmax_\w+", text), text


def test_loading_the_commands_imports_nothing_heavy():
    heavy = "{'asyncio', 'broker_sim', 'cryptography', 'fastavro', 'rich', 'trio_websocket'}"
    code = f"import sys, dagwatch._cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
