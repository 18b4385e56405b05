import json
import re
import secrets
import sys
import urllib.error
import urllib.request

import pytest

from tests.support.faces import eventually
from tests.support.processes import ROOT, running
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize("broker", ["sim", pytest.param("standalone", marks=pytest.mark.pulsar)])
def test_the_blocking_script_reads_back_what_it_sent(request, broker):
    url, topic = request.getfixturevalue(broker).url, f"greetings-{secrets.token_hex(6)}"
    with running(sys.executable, ROOT / "examples/blocking_script.py", url, topic) as script:
        output, errors = script.communicate(timeout=PATIENCE)
    names = ("Ada", "Edsger", "Grace")
    assert sorted(output.splitlines()) == [f"{name} b'hello, {name}'" for name in names]
    assert (errors, script.returncode) == ("", 0)


def test_the_fastapi_service_starts_in_an_outage_recovers_and_stops_cleanly(sim):
    def call(path, method="GET"):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(urllib.request.Request(base + path, method=method))
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return response.status, response.read().decode()

    variables = f"DAGWATCH_URL={sim.pulsar_url}", f"DAGWATCH_ADMIN_URL={sim.admin_url}"
    app = "--app-dir", ROOT / "examples", "fastapi_service:app", "--port", "0", "--no-access-log"
    outage = sim.outage()
    outage.__enter__()
    with running("env", *variables, sys.executable, "-m", "uvicorn", *app) as service:
        base = next(
            found[0] for line in service.stderr if (found := re.search(r"http://\S+", line))
        )
        assert call("/health")[0] == 503
        assert call("/orders/ada?amount=1", "POST") == (503, '{"detail":{"maybe_stored":false}}')
        outage.__exit__(None, None, None)
        eventually(lambda: call("/health")[0] == 200)
        for amount in (2, 3):
            assert call(f"/orders/ada?amount={amount}", "POST")[0] == 201
        eventually(lambda: json.loads(call("/totals")[1]) == {"ada": 5})
        assert re.search(r'dagwatch_sent_messages_total\{.*/orders"} 2.0', call("/metrics")[1])
        service.terminate()
        assert "Traceback" not in service.communicate(timeout=PATIENCE)[1]
    assert sim.backlog("orders", "totals") == 0
