"""`dagwatch doctor`: where the way in breaks, what it prints, and that it ends in time."""

import errno
import json
import math
import os
import shlex
import socket
from contextlib import asynccontextmanager, suppress

import pytest
import trio
import trio.testing

import broker_sim
import dagwatch
from dagwatch._cli.doctor import way_in
from dagwatch._cli.doctor.report import Report, Status
from dagwatch._model.addresses import parse_service_url
from dagwatch._net.auth.tokens import TokenSource
from dagwatch._net.http import HttpClient
from dagwatch._protocol import schema
from dagwatch._protocol.codes import ServerError
from tests.support.command_line import invoke
from tests.support.credentials import TOKEN_PLUGIN, Authority
from tests.support.doctor import apply, examine, urls_of
from tests.support.tap import open_listener, open_tap

WAY_IN = ["name", "TCP", "TLS", "handshake", "token", "proxy", "watch", "lookup"]
WAY_IN += ["controller", "admin"]
SETTINGS = ["retention", "message TTL", "size quota", "age quota", "expiry", "deduplication"]
SETTINGS += ["batch acks", "subscriptions", "dead letters"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@asynccontextmanager
async def open_secured(*names, **options):
    authority = Authority()
    authority.ca.cert_pem.write_to_path("ca.pem")
    await trio.Path("my token").write_text("s3cret")
    secured = {"ssl_context": authority.server(*names), "tokens": {"s3cret": math.inf}}
    async with broker_sim.open_simulator(**secured, **options) as sim:
        sim.create("t")
        yield sim


LOGIN = "--ca-file ca.pem --token-file 'my token'"


async def breaks_at(step, arguments):
    """Returns the message. No later step may be ok, and every check must be accounted for."""
    findings = await examine(arguments, 1)
    assert [each.check for each in findings] == WAY_IN + SETTINGS
    assert findings.checks("broken") == [step]
    assert {each.status for each in findings[WAY_IN.index(step) + 1 :]} == {"unchecked"}
    return findings.of(step).message


def answer_with(monkeypatch, route, status, body=b""):
    request = HttpClient.request

    async def replaced(self, method, target, *rest):
        response = await request(self, method, target, *rest)
        return response._replace(status=status, body=body) if target.endswith(route) else response

    monkeypatch.setattr(HttpClient, "request", replaced)


async def test_the_whole_way_through_a_proxy_with_tls_and_a_token():
    async with open_secured(proxy=True, brokers=2) as sim:
        sim.split("t", 0)
        findings = await examine(f"t {urls_of(sim)} {LOGIN}", 1)
    assert [each.check for each in findings] == WAY_IN + SETTINGS
    assert findings.checks("ok")[:10] == WAY_IN
    assert findings.checks("risk") == ["retention", "deduplication"]
    assert " and " in findings.of("lookup").message


async def test_people_get_a_line_for_each_finding_and_one_for_its_cure():
    async with broker_sim.open_simulator() as sim:
        done = await invoke(f"doctor {urls_of(sim)}", 1)
        alone = await invoke(f"doctor --url {sim.url}")
    lines = done.stdout.splitlines()
    assert lines[10].startswith("RISK         retention      none (the broker's default): ")
    assert lines[10].endswith(". To keep 1d of messages, for all of public/default:")
    assert lines[11] == (
        "    dagwatch topics retention public/default --time 1d --size unlimited "
        f"--admin-url {sim.admin_url}"
    )
    assert done.stderr == "0 broken, 2 at risk, 3 not checked, 12 ok\n"
    assert alone.stdout.splitlines()[-2:] == [
        "not checked  admin          give --admin-url",
        f"not checked  {', '.join(SETTINGS)}: they need the admin service",
    ]


async def test_with_an_admin_url_alone_no_default_broker_is_dialled(monkeypatch):
    monkeypatch.delattr(way_in, "_resolve")
    async with broker_sim.open_simulator() as sim:
        findings = await examine(f"--admin-url {sim.admin_url}", 1)
    assert findings.checks("unchecked")[:9] == WAY_IN[:9]
    assert findings.of("retention").status == "risk"


@pytest.fixture
def let_time_pass(monkeypatch):
    """A command's clock stands still until this is called, so that only that step can time out."""
    run, running = trio.run, []

    def run_on_a_mock_clock(main, *arguments):
        clock = trio.testing.MockClock()

        async def note_and_run():
            running.append((trio.lowlevel.current_trio_token(), clock))
            await main(*arguments)
            assert clock.current_time() <= 3 * 10

        return run(note_and_run, clock=clock)

    def let_time_pass(*_):
        token, clock = running[-1]
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(setattr, clock, "autojump_threshold", 0)

    monkeypatch.setattr(trio, "run", run_on_a_mock_clock)
    return let_time_pass


@pytest.fixture
def resolver(monkeypatch):
    """Knows only known.test."""
    resolve = socket.getaddrinfo

    def getaddrinfo(host, port, family=0, kind=0, proto=0, flags=0):
        name = os.fsdecode(host)
        if name == "127.0.0.1" or flags & socket.AI_NUMERICHOST:
            return resolve(host, port, family, kind, proto, flags | socket.AI_NUMERICHOST)
        if name == "known.test":
            return resolve("127.0.0.1", port, family, kind, proto, flags)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


async def test_a_name_that_is_unknown(resolver):
    message = await breaks_at("name", "--url pulsar://unknown.test")
    assert message.startswith("cannot resolve unknown.test: Name or service not known; check")
    message = await breaks_at("admin", "--admin-url http://unknown.test")
    assert "Name or service not known" in message


async def test_one_bad_address_is_a_break_and_the_rest_is_still_checked(resolver):
    async with broker_sim.open_simulator() as sim:
        port, web_port = (url.rpartition(":")[2] for url in (sim.pulsar_url, sim.admin_url))
        urls = f"--url pulsar://unknown.test,known.test:{port}"
        findings = await examine(f"{urls} --admin-url http://unknown.test,known.test:{web_port}", 1)
    assert findings.checks("broken") == ["name", "admin"]
    assert ("name", "ok", "known.test is 127.0.0.1", None) in findings
    assert findings.of("lookup").status == findings.of("expiry").status == "ok"


async def test_a_port_that_refuses_connections():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        url = f"--url pulsar://127.0.0.1:{bound.getsockname()[1]}"
        assert "Connection refused" in await breaks_at("TCP", url)


async def test_a_resolver_or_a_network_that_never_answers(resolver, let_time_pass, monkeypatch):
    async def stay_silent(*_, **__):
        let_time_pass()
        await trio.sleep_forever()

    monkeypatch.setattr(trio, "open_tcp_stream", stay_silent)
    assert "firewall" in await breaks_at("TCP", "--url pulsar://known.test")
    monkeypatch.setattr(trio.socket, "getaddrinfo", stay_silent)
    message = await breaks_at("name", "--url pulsar://known.test --timeout 2.5")
    assert message.startswith("known.test was not resolved within 2.5 s")


async def test_a_port_that_accepts_and_stays_silent(let_time_pass):
    async def stay_silent(stream):
        async with stream:
            if await stream.receive_some():
                let_time_pass()
            await trio.sleep_forever()

    async with open_listener(stay_silent, memory=False) as address:
        for step, url in [
            ("TLS", "--url pulsar+ssl"),
            ("handshake", "--url pulsar"),
            ("admin", "--admin-url http"),
        ]:
            assert "10 s" in await breaks_at(step, f"{url}://{address}")


async def test_a_wrong_port_scheme_authority_or_token():
    Authority().ca.cert_pem.write_to_path("other.pem")
    await trio.Path("wrong").write_text("wrong")
    async with open_secured(strict=False) as sim:
        url, plain = sim.pulsar_url, sim.pulsar_url.replace("+ssl", "")
        web = sim.admin_url.replace("https", "pulsar+ssl")
        for step, options, words in [
            ("TLS", f"--url {url} --ca-file other.pem", "signed it with --ca-file"),
            ("handshake", f"--url {plain}", "use pulsar+ssl://"),
            ("handshake", f"--url {web} {LOGIN}", "HTTP port"),
            ("token", f"--url {url} --ca-file ca.pem", "pass one with --token-file"),
            ("token", f"--url {url} --ca-file ca.pem --token-file wrong", "refused"),
            ("admin", f"--admin-url {sim.admin_url} --ca-file ca.pem", "--token-file"),
            ("admin", f"--admin-url {sim.admin_url}/wrong/path {LOGIN}", "404"),
        ]:
            assert words in await breaks_at(step, options)
    async with open_secured("another.test") as sim:
        assert "host name" in await breaks_at("TLS", f"--url {sim.pulsar_url} {LOGIN}")


async def test_a_token_that_cannot_be_fetched(monkeypatch):
    async def fail(*_):
        raise dagwatch.AuthError("the issuer is down")

    monkeypatch.setattr(TokenSource, "fetch", fail)
    async with broker_sim.open_simulator() as sim:
        assert await breaks_at("token", f"--url {sim.url}") == "the issuer is down"


async def test_the_token_of_an_encrypted_url_goes_to_no_plaintext_admin_url():
    dialled = []

    async def note(stream):
        dialled.append(await stream.aclose())

    async with open_secured() as sim, open_listener(note, memory=False) as address:
        options = f"--url {sim.pulsar_url} --admin-url http://{address} {LOGIN}"
        assert "is not encrypted" in await breaks_at("admin", options)
    assert not dialled


async def test_a_proxy_that_is_old_or_reaches_no_broker():
    def refuse_bridges(line, frame):
        if frame.command.HasField("proxy_to_broker_url"):
            code = ServerError.ServiceNotReady
            line.to_client(schema.Error(request_id=2**64 - 1, error=code, message="no"))
        else:
            line.to_client(schema.Connected(server_version="Pulsar Server4.0.8"))

    async with broker_sim.open_simulator(proxy=True) as sim, open_tap(sim.pulsar_url) as tap:
        with tap.on_request(schema.Connect, refuse_bridges):
            assert "too old" in await breaks_at("proxy", f"--url {tap.url}")
        with sim.outage(0):
            assert "behind that address" in await breaks_at("proxy", f"--url {sim.pulsar_url}")


async def test_a_listener_that_is_missing_or_wrong_shows_even_without_a_topic():
    async with broker_sim.open_simulator(listeners=True) as sim:
        url = f"--url {sim.pulsar_url}"
        assert "choose another with --listener" in await breaks_at("lookup", url)
        assert "give --listener a name" in await breaks_at("lookup", f"{url} --listener wrong")
        assert (await examine(f"{url} --listener external", 0)).of("lookup").status == "ok"


@pytest.mark.parametrize(
    ("step", "request_kind"), [("watch", schema.ScalableTopicLookup), ("lookup", schema.Lookup)]
)
async def test_a_broker_that_never_answers(step, request_kind, let_time_pass):
    async with broker_sim.open_simulator() as sim, open_tap(sim.pulsar_url) as tap:
        sim.create("t")
        with tap.on_request(request_kind, let_time_pass):
            assert "3 s" in await breaks_at(step, f"t --url {tap.url} --timeout 3")


async def test_an_admin_service_that_falls_silent_is_not_asked_again(let_time_pass, monkeypatch):
    request = HttpClient.request

    async def stay_silent_on_the_ttl(self, method, target, *rest):
        if target.endswith("/messageTTL"):
            let_time_pass()
            await trio.sleep_forever()
        return await request(self, method, target, *rest)

    monkeypatch.setattr(HttpClient, "request", stay_silent_on_the_ttl)
    async with broker_sim.open_simulator() as sim:
        findings = await examine(urls_of(sim), 1)
    assert findings.checks("broken") == ["message TTL"]
    assert findings.checks("unchecked") == ["controller", *SETTINGS[2:]]


async def test_a_lookup_that_is_refused_for_a_moment_is_no_break():
    async with broker_sim.open_simulator() as sim:
        sim.create("t")
        sim.refuse_next("lookup")
        assert (await examine(f"t --url {sim.url}", 0)).of("lookup").status == "ok"


async def test_a_controller_that_cannot_be_reached_although_every_segment_can(monkeypatch):
    dial = trio.open_tcp_stream

    async def refuse_the_controller(host, port, **options):
        if port == controller:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        return await dial(host, port, **options)

    async with broker_sim.open_simulator(brokers=2) as sim:
        sim.create("t")
        sim.move_controller("t", to=1)
        first, second = parse_service_url(sim.pulsar_url)
        found = (await examine(f"t --url {first}", 0)).of("controller")
        assert (found.status, found.message.split()[-1]) == ("ok", second.authority)
        controller = second.port
        monkeypatch.setattr(trio, "open_tcp_stream", refuse_the_controller)
        assert second.authority in await breaks_at("controller", f"t --url {first}")


async def test_a_controller_that_only_a_join_would_find_is_not_checked():
    async with broker_sim.open_simulator(listeners=True, brokers=2) as sim:
        sim.create("t")
        sim.move_controller("t", to=1)
        sim.create_classic("c")
        options = f"--url {sim.pulsar_url} --listener external"
        found = (await examine(f"t {options}", 0)).of("controller")
        assert (await examine(f"c {options}", 0)).of("controller").status == "unused"
    assert found.status == "unchecked"
    assert "list every broker in --url" in found.message


async def test_subscriptions_on_a_segment_without_a_broker_are_not_called_absent(monkeypatch):
    layout = {"segments": {"0": {"state": "ACTIVE", "ownerBroker": None}}}
    answer_with(monkeypatch, "/stats", 200, json.dumps({"layout": layout}).encode())
    async with broker_sim.open_simulator() as sim:
        sim.create("t-dead")
        findings = await examine(f"t-dead {urls_of(sim)}", 1)
    for check in ("subscriptions", "dead letters"):
        assert findings.of(check).status == "unchecked"
        assert findings.of(check).message.startswith("no broker serves segment 0")


async def test_a_cure_goes_to_no_default_url_and_repeats_no_misplaced_token():
    async with broker_sim.open_simulator() as sim:
        cure = (await examine(f"t --url {sim.url}", 1)).of("watch").cure
        assert cure == "dagwatch topics create public/default/t --admin-url URL"
        findings = await examine(f"eyJhbGc.eyJzdWI.s3cret {urls_of(sim)}", 1)
    assert findings.of("watch").cure is None


def test_a_terminal_gets_whole_words_and_a_cure_on_one_line(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "80")
    cure = "dagwatch " + "word " * 30
    Report(as_json=False).add("expiry", Status.RISK, "some-name " * 8, cure)
    assert capsys.readouterr().out.splitlines() == [
        "RISK         expiry        " + " some-name" * 5,
        " " * 27 + " some-name" * 3,
        f"    {cure}",
    ]


async def test_urls_of_two_clusters():
    async with broker_sim.open_simulator() as one, broker_sim.open_simulator() as other:
        one.create("t")
        findings = await examine(f"t --url {one.pulsar_url} --admin-url {other.admin_url}", 1)
    (broken,) = (each for each in findings if each.status == "broken")
    assert "of one cluster" in broken.message
    assert findings.checks("unchecked") == ["controller", *SETTINGS]  # a new topic has none


@pytest.mark.parametrize(
    ("status", "body", "outcome"),
    [
        (404, b"<html>a gateway</html>", "unchecked"),
        (403, b'{"reason": "Unauthorized"}', "unchecked"),
        (500, b'{"reason": "the store is down\\u001b[2J\\nok  forged"}', "broken"),
        (200, b'{"brokerClientAuthenticationParameters": "s3cret"}', "broken"),
        (200, b"[]", "broken"),
    ],
)
async def test_a_default_that_cannot_be_read_is_never_ok(monkeypatch, status, body, outcome):
    answer_with(monkeypatch, "/runtime", status, body)
    async with broker_sim.open_simulator() as sim:
        findings = await examine(urls_of(sim), int(outcome == "broken"))
        text = (await invoke(f"doctor {urls_of(sim)}", int(outcome == "broken"))).stdout
    assert findings.of("retention").status == outcome
    assert not set(findings.checks("ok")) & set(SETTINGS)
    assert "\x1b" not in text
    assert "\nok  forged" not in text


async def test_a_risk_is_reported_although_a_default_beside_it_is_withheld(monkeypatch):
    answer_with(monkeypatch, "/runtime", 403, b'{"reason": "Unauthorized"}')
    async with broker_sim.open_simulator() as sim:
        quota = (1024, "consumer_backlog_eviction")
        sim.set_policies("public/default", backlog_quota=quota, retention=(0, 0))
        assert (await examine(urls_of(sim), 1)).checks("risk") == ["retention", "size quota"]


async def test_a_brokers_defaults_are_risks_too(monkeypatch):
    conf = {
        "defaultRetentionTimeInMinutes": "60",
        "defaultRetentionSizeInMB": "0",
        "ttlDurationDefaultInSeconds": "90",
        "backlogQuotaDefaultLimitGB": "0.5",
        "backlogQuotaDefaultLimitSecond": "172800",
        "backlogQuotaDefaultRetentionPolicy": "consumer_backlog_eviction",
        "subscriptionExpirationTimeMinutes": "120",
        "brokerDeduplicationEnabled": "true",
        "acknowledgmentAtBatchIndexLevelEnabled": "true",
    }
    answer_with(monkeypatch, "/runtime", 200, json.dumps(conf).encode())
    async with broker_sim.open_simulator() as sim:
        findings = await examine(urls_of(sim), 1)
    seen = [each.message.split()[0] for each in findings if each.status == "risk"]
    assert seen == ["none", "90s", "512M", "2d", "2h"]
    assert "--time 3d" in findings.of("retention").cure


async def test_dropped_acks_within_batches():
    async with broker_sim.open_simulator() as sim:
        for enabled, status in [(False, "risk"), (True, "ok")]:
            sim.set_policies("public/default", acknowledgment_at_batch_index_level_enabled=enabled)
            assert (await examine(urls_of(sim), 1)).of("batch acks").status == status


async def test_a_namespace_has_all_its_dead_letter_topics_checked_up_to_a_limit():
    async with broker_sim.open_simulator() as sim:
        for n in range(22):
            sim.create(f"t{n:02}-DLQ")
        letters = [each for each in await examine(urls_of(sim), 1) if each.check == "dead letters"]
    assert [each.status for each in letters] == [*["risk"] * 20, "unchecked", "unchecked"]
    assert "t20-DLQ and public/default/t21-DLQ" in letters[-2].message
    assert letters[-1].message.startswith("only topics named like orders-dead or ...-DLQ were")


async def test_a_dead_letter_topic_with_an_odd_name_or_just_deleted_is_not_checked(monkeypatch):
    listed = [f"persistent://public/default/{name}" for name in ("a b?-DLQ", "gone-DLQ")]
    answer_with(monkeypatch, "/partitioned", 200, json.dumps(listed).encode())
    async with broker_sim.open_simulator() as sim:
        sim.create("t-dead")
        letters = [each for each in await examine(urls_of(sim), 1) if each.check == "dead letters"]
    assert [each.status for each in letters] == ["unchecked", "unchecked", "risk", "unchecked"]


async def test_a_cure_has_the_connection_options_and_no_secret(tmp_path, monkeypatch):
    async with open_secured() as sim:
        variables = {"DAGWATCH_ADMIN_URL": sim.admin_url, "DAGWATCH_CA_FILE": "ca.pem"}
        findings = await examine("--token-file 'my token'", 1, **variables)
        assert shlex.split(findings.of("deduplication").cure)[:9] == [
            *("pulsar-admin", "--admin-url", sim.admin_url, "--auth-plugin", TOKEN_PLUGIN),
            *("--auth-params", f"file:{tmp_path}/my token"),
            *("--tls-trust-cert-path", f"{tmp_path}/ca.pem"),
        ]

        conf = f"webServiceUrl={sim.admin_url}\nauthPlugin={TOKEN_PLUGIN}\nauthParams=s3cret"
        await trio.Path("my.conf").write_text(conf)
        cure = (await examine("--config my.conf --ca-file ca.pem", 1)).of("deduplication").cure
        assert cure.startswith(f"PULSAR_CLIENT_CONF={tmp_path}/my.conf pulsar-admin --tls-trust")

        reading, writing = os.pipe()
        os.write(writing, b"s3cret")
        os.close(writing)
        piped = await examine(f"--token-file /dev/fd/{reading}", 1, **variables)
        os.close(reading)
        assert "--token-file FILE " in piped.of("retention").cure

        monkeypatch.chdir(tmp_path.parent)
        await apply(findings.of("retention").cure, None)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a/b/c/d", "tenant/namespace/name"),
        ("/x", "namespace"),
        ("--timeout 0", "--timeout"),
        ("--timeout nan", "--timeout"),
        ("--admin-url pulsar://unknown.test", "http://"),
        ("--token-file missing", "--token-file"),
        ("--listener ''", "--listener"),
    ],
)
async def test_a_mistake_is_named_before_any_step(arguments, words, resolver):
    done = await invoke(f"doctor --url pulsar://unknown.test {arguments}", 2)
    assert words in done.stderr
    assert not done.stdout
