import ast
import inspect
import math
import re
import ssl
import subprocess
import sys
import types
from pathlib import Path

import prometheus_client
import pytest

import broker_sim
import dagwatch
from tests.support.credentials import Authority
from tests.support.keys import key_pair
from tests.support.processes import ROOT

PAGES = {
    page: page.read_text(encoding="utf-8")
    for page in [
        ROOT / "README.md",
        ROOT / "benchmarks/README.md",
        *sorted(ROOT.glob("docs/**/*.md")),
    ]
}


def blocks(condition):
    return [
        pytest.param(code, id=page.name)
        for page, text in PAGES.items()
        for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        if condition(code)
    ]


def is_test_file(code):
    return "def test_" in code


def is_program(code):
    return code.startswith(("import ", "from ")) and not is_test_file(code)


@pytest.mark.parametrize("code", blocks(is_program))
def test_a_program_in_the_docs_prints_what_its_comments_say_and_nothing_else(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == re.findall(r"print\(.*  # (.*)", code)


async def run_with_one_turn_of_each_loop(code, names):
    for node in ast.walk(tree := ast.parse(code)):
        if isinstance(node, ast.AsyncFor):
            node.body.append(ast.Break())
    ast.fix_missing_locations(tree)
    outcome = eval(compile(tree, "the docs", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.isawaitable(outcome):
        await outcome


@pytest.mark.parametrize("code", blocks(lambda code: not (is_program(code) or is_test_file(code))))
async def test_a_fragment_in_the_docs_runs(code, tmp_path, monkeypatch):
    async def handle(message):
        assert message.value

    authority = Authority()
    monkeypatch.chdir(tmp_path)
    authority.ca.cert_pem.write_to_path("ca.pem")
    (tmp_path / "token.txt").write_text("secret\n")
    (tmp_path / "secret.txt").write_text("secret\n")
    for name, pem in zip(("ops.pub", "ops.key"), key_pair("p256"), strict=True):
        (tmp_path / name).write_text(pem)
    key = '{"client_id": "a", "client_secret": "b", "issuer_url": "https://issuer.invalid"}'
    (tmp_path / "key.json").write_text(key)
    secured = {"ssl_context": authority.server(), "tokens": {"secret": math.inf}}
    async with (
        broker_sim.open_simulator() as sim,
        broker_sim.open_simulator(**secured) as tls_sim,
        dagwatch.open_client(sim.url) as client,
        client.open_producer("orders", create=True) as producer,
        client.open_queue_consumer("orders", "docs") as consumer,
    ):
        await producer.send(b"paid")
        for url in (sim.pulsar_url, sim.admin_url, tls_sim.pulsar_url, tls_sim.admin_url):
            code = re.sub(rf'"{re.escape(url.partition(":")[0])}://[^"]*"', f'"{url}"', code)
        registry = types.SimpleNamespace(REGISTRY=prometheus_client.CollectorRegistry())
        modules = {"dagwatch": dagwatch, "ssl": ssl, "Path": Path, "prometheus_client": registry}
        messages = {"values": [b"1"], "keys": ["k"]}
        await run_with_one_turn_of_each_loop(code, locals() | modules | messages)


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", PAGES.get(page, ""), re.MULTILINE)
        return ["", *(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)]

    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            assert anchor in anchors(target), (page.name, path, anchor)


def test_every_public_name_and_metric_is_documented():
    modules = dagwatch, dagwatch.otel, dagwatch.prometheus, dagwatch.testing, broker_sim
    names = [name for module in modules for name in module.__all__]
    names += [f"`{metric.name}" for metric in dagwatch._metering.METRICS]
    text = "".join(PAGES.values())
    assert [name for name in names if name not in text] == []


def test_importing_loads_neither_the_websocket_wire_nor_the_command_line():
    heavy = "{'broker_sim', 'click', 'cramjam', 'msgpack', 'rich', 'trio_websocket'}"
    code = f"import sys, dagwatch; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
