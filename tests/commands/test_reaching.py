"""Every command through a proxy and through an external listener, and the flags for such setups."""

import math
from pathlib import Path

import pytest

import broker_sim
import dagwatch
from dagwatch._cli.output import explain
from dagwatch._protocol import schema
from dagwatch._protocol.codes import SubType
from tests.support.command_line import run
from tests.support.credentials import Authority
from tests.support.tap import open_listener, open_tap


@pytest.fixture(autouse=True)
def _in_a_folder_with_lines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lines").write_text("paid\n")


def urls_of(sim):
    return {"DAGWATCH_URL": sim.pulsar_url, "DAGWATCH_ADMIN_URL": sim.admin_url}


async def run_every_command(**variables):
    for command, words in [
        ("topics create u --segments 2", "epoch 0"),
        ("topics split u 0", "epoch 1"),
        ("topics merge u 2 3", "epoch 2"),
        ("topics list", "public/default/u"),
        ("subscriptions create u s", "s"),
        ("produce u lines", "1 sent, 0 failed"),
        ("subscriptions list u", "queue"),
        ("lag u", "backlog 1"),
        ("consume u --stop-at-end", "paid"),
        ("consume u --mode queue --subscription q --count 1 --ack", "paid"),
        ("consume u --mode stream --subscription t --count 1 --ack", "paid"),
        ("subscriptions delete u s", "s"),
        ("watch u --once", "epoch 2"),
        ("topics delete u", "u"),
        ("demo", " 0 lost"),
    ]:
        assert words in await run(command, **variables), command


@pytest.mark.parametrize("secured", [False, True])
async def test_every_command_works_through_a_proxy(secured, tmp_path):
    options, variables = {}, {}
    if secured:
        authority = Authority()
        authority.ca.cert_pem.write_to_path("ca.pem")
        (tmp_path / "token.txt").write_text("s3cret")
        options = {"ssl_context": authority.server(), "tokens": {"s3cret": math.inf}}
        variables = {"DAGWATCH_CA_FILE": "ca.pem", "DAGWATCH_TOKEN_FILE": "token.txt"}
    async with broker_sim.open_simulator(brokers=2, proxy=True, drain_poll=0.05, **options) as sim:
        await run_every_command(**urls_of(sim), **variables)


async def test_every_command_works_through_an_external_listener():
    async with broker_sim.open_simulator(brokers=2, listeners=True, drain_poll=0.05) as sim:
        await run_every_command(**urls_of(sim), DAGWATCH_LISTENER="external")


async def test_the_listener_comes_from_a_flag_a_variable_or_the_file(tmp_path):
    async with broker_sim.open_simulator(listeners=True) as sim:
        sim.create("t")
        produce = f"produce t lines --url {sim.pulsar_url}"
        assert "with --listener" in await run(produce, 1)
        assert "give --listener a name" in await run(f"{produce} --listener wrong", 1)
        assert "--listener" in await run(f"{produce} --listener ''", 2)
        (tmp_path / "client.conf").write_text("listenerName = external \n")
        await run(f"{produce} --config client.conf")
        (tmp_path / "client.conf").write_text("listenerName=wrong\n")
        await run(f"{produce} --config client.conf", DAGWATCH_LISTENER="external")
        await run(f"{produce} --listener external", DAGWATCH_LISTENER="wrong")
        assert len(sim.messages("t")) == 3


async def test_an_admin_url_may_have_a_path(tmp_path):
    heads = []

    async def serve(stream):
        async with stream:
            heads.append(bytes(await stream.receive_some()))
            await stream.send_all(b'HTTP/1.1 200 OK\r\n\r\n["topic://public/default/t"]')

    async with open_listener(serve, memory=False) as address:
        (tmp_path / "client.conf").write_text(f"webServiceUrl=http://{address}/Ops/pulsar/\n")
        for option in ("--config client.conf", f"--admin-url http://{address}/Ops/pulsar"):
            assert await run(f"topics list --scalable {option}") == "topic://public/default/t\n"
            assert heads.pop().startswith(b"GET /Ops/pulsar/admin/v2/scalable/public/default ")


async def test_the_reader_prefix_begins_the_name_of_a_reader():
    async with broker_sim.open_simulator() as sim, open_tap(sim.pulsar_url) as tap:
        sim.create("t")
        await run(f"produce t lines --url {tap.url}")
        await run(f"consume t --count 1 --reader-prefix billing --url {tap.url}")
        names = [command.subscription for command in tap.requests(schema.Subscribe)]
    assert names
    assert all(name.startswith("billing") for name in names)


@pytest.mark.parametrize("hashing", ["murmur3", "java_string", "boost"])
async def test_classic_hashing_places_keys_as_the_library_does(hashing, tmp_path):
    keys = [f"customer-{n}" for n in range(20)]
    (tmp_path / "lines").write_text("".join(f'{{"k": "{key}"}}\n' for key in keys))
    async with broker_sim.open_simulator(strict=False) as sim:
        sim.create_classic("c", 7)
        await run(f"produce c lines --key-field k --classic-hashing {hashing}", **urls_of(sim))
        async with (
            dagwatch.open_client(sim.url) as client,
            client.open_producer("c", classic_hashing=hashing) as producer,
        ):
            for key in keys:
                await producer.send(b"again", key=key)
        stored = sim.messages("c")
    assert len(stored) == 2 * len(keys)
    assert len({(message.key, message.segment_id) for message in stored}) == len(keys)


async def test_the_classic_mode_is_the_type_of_the_subscription():
    async with broker_sim.open_simulator() as sim, open_tap(sim.pulsar_url) as tap:
        sim.create_classic("c")
        await run(f"produce c lines --url {tap.url}")
        joining = f"consume c --url {tap.url} --subscription s --count 1 --classic-mode failover"
        assert await run(f"{joining} --mode stream") == "paid\n"
        joins = [each for each in tap.requests(schema.Subscribe) if each.subscription == "s"]
        assert joins[-1].subType == SubType.FAILOVER
        assert "--classic-mode needs --mode stream" in await run(f"{joining} --mode queue", 2)


@pytest.mark.parametrize(
    ("remedy", "at_a_shell"),
    [
        ("choose another with listener=", "choose another with --listener"),
        ("name, and reader_prefix=, with your role", "name, and --reader-prefix, with your role"),
        ("pass admin_url= and start", "pass --admin-url and start"),
        ('classic_mode="failover" or "key_shared"', "--classic-mode failover or key_shared"),
        ("the topic my_listener=1", "the topic my_listener=1"),
    ],
)
def test_a_remedy_names_the_flag_and_not_the_argument(remedy, at_a_shell):
    assert explain(remedy) == at_a_shell
