"""TLS, tokens and client certificates, on one real broker."""

import json
import logging
import secrets
from collections import Counter

import pytest
import trio

import dagwatch
from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.auth.security import Security
from dagwatch._net.http import HttpClient
from tests.support.credentials import TOKEN_PLUGIN, Authority, SecuredStandalone
from tests.support.issuer import OAUTH2_PLUGIN, Issuer
from tests.support.processes import dagwatch as run_dagwatch
from tests.support.waiting import take, until, values

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("secured")]

BRIEF = 10  # seconds of a token, which must outlast a handshake on a busy machine


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with SecuredStandalone(tmp_path_factory.mktemp("secured")) as broker:
        yield broker


def as_role(broker, role):
    return {"token": broker.token(role), "ssl_context": broker.authority.client()}


@pytest.fixture
async def topic(broker):
    """One on which the role app may produce and consume, and the role reader only consume."""
    name = f"topic-{secrets.token_hex(6)}"
    async with dagwatch.open_admin(broker.tls_admin_url, **as_role(broker, "admin")) as admin:
        await admin.create(name)
    addresses = parse_admin_url(broker.tls_admin_url)
    http = HttpClient(addresses, 30, 30, Security(addresses[0], **as_role(broker, "admin")))
    for role, actions in {"app": ["produce", "consume"], "reader": ["consume"]}.items():
        path = f"/admin/v2/namespaces/public/default/permissions/{role}"
        assert (await http.request("POST", path, json.dumps(actions).encode())).status == 204
    return name


async def connect(url, **options):
    async with dagwatch.open_client(url, **options):
        pass


async def ask_admin(url, **options):
    async with dagwatch.open_admin(url, **options) as admin:
        await admin.topics("public/default")


async def test_a_producer_and_all_three_consumers_work_through_a_split(broker, topic):
    async with (
        dagwatch.open_admin(broker.tls_admin_url, **as_role(broker, "admin")) as admin,
        dagwatch.open_client(
            broker.tls_url, admin_url=broker.tls_admin_url, **as_role(broker, "app")
        ) as client,
        client.open_producer(topic) as producer,
        client.open_queue_consumer(topic, "queue") as queue,
        client.open_stream_consumer(topic, "stream") as stream,
        client.open_checkpoint_consumer(topic) as reader,
    ):
        sent = [b"before", bytes(2_000_000), b"after"]
        await producer.send(sent[0], key="k")
        await admin.split(topic, 0)
        await producer.enqueue_many(sent[1:], keys=["k", "k"])
        assert sorted(values(await take(queue, 3))) == sorted(sent)
        assert values([(await take(stream, 1))[0] for _ in sent]) == sent
        assert values(await take(reader, 3, ack=False)) == sent


async def test_a_client_certificate_stands_in_for_a_token(broker, topic):
    async with (
        dagwatch.open_client(
            broker.tls_url,
            admin_url=broker.tls_admin_url,
            ssl_context=broker.authority.client("reader"),
        ) as client,
        client.open_queue_consumer(topic, "work"),
    ):
        with pytest.raises(dagwatch.AuthError, match="not authorized to Produce"):
            async with client.open_producer(topic):
                pass


async def test_live_connections_outlast_their_tokens(broker, topic, events, caplog):
    def renewals():
        return sum("renewed" in record.message for record in caplog.records)

    caplog.set_level(logging.DEBUG, "dagwatch")
    async with (
        dagwatch.open_client(
            broker.tls_url,
            token=lambda: broker.token("app", lifetime=BRIEF),
            ssl_context=broker.authority.client(),
            on_event=events,
        ) as client,
        client.open_producer(topic) as producer,
        client.open_checkpoint_consumer(topic) as reader,
    ):
        # There are two connections, and only a second challenge proves the first answer good.
        await until(lambda: events or renewals() >= 4)
        await producer.send(b"still here")
        assert values(await take(reader, 1, ack=False)) == [b"still here"]
    assert events == []


async def test_a_fixed_token_that_expires_fails_the_client_and_says_so(broker, events):
    options = as_role(broker, "app") | {"token": broker.token("app", lifetime=BRIEF)}
    with pytest.raises(dagwatch.AuthError, match=r"the token expired at.*function"):
        async with dagwatch.open_client(broker.tls_url, on_event=events, **options):
            await events.wait_for(dagwatch.Failed)
    assert Counter(map(type, events)) == {dagwatch.Failed: 1}


@pytest.mark.parametrize("service", ["broker", "admin"])
async def test_each_mistake_is_named_with_its_remedy(broker, service):
    urls = [(broker.tls_url, broker.url), (broker.tls_admin_url, broker.admin_url)]
    (tls, plain), (other_tls, other_plain) = urls if service == "broker" else urls[::-1]
    attempt = connect if service == "broker" else ask_admin
    good = as_role(broker, "admin")
    token = {"token": good["token"]}
    stranger = broker.authority.client()
    Authority().certificate_for("admin").configure_cert(stranger)

    def mix(scheme_from, port_from):
        return f"{scheme_from.partition('://')[0]}://{port_from.partition('://')[2]}"

    for url, options, error, words in [
        (tls, token, dagwatch.ConnectError, "not trusted.*authority.*ssl_context"),
        (tls.replace("127.0.0.1", "localhost"), good, dagwatch.ConnectError, "use a host name"),
        (tls, good | {"token": broker.token("admin", -60)}, dagwatch.AuthError, "expired at"),
        (tls, good | {"token": good["token"][:-9]}, dagwatch.AuthError, "token is whole"),
        (tls, good | {"token": None}, dagwatch.AuthError, "no token was given"),
        (plain, {}, dagwatch.AuthError, "no token was given"),
        (tls, {"ssl_context": stranger}, dagwatch.ConnectError, "wants a client certificate"),
        (mix(tls, plain), good, dagwatch.ConnectError, "did not answer in TLS.*TLS port"),
        (mix(plain, tls), token, dagwatch.DagwatchError, "expects TLS"),
        (mix(plain, other_plain), token, dagwatch.DagwatchError, "HTTP port.*usually"),
        (mix(tls, other_tls), good, dagwatch.DagwatchError, "HTTP port.*usually"),
    ]:
        with pytest.raises(error, match=words) as caught:
            await attempt(url, **options)
        assert url in str(caught.value)
        assert "eyJ" not in str(caught.value)


async def test_a_missing_permission_is_told_from_a_bad_token(broker, topic):
    options, words = as_role(broker, "nobody"), "(?i)authorized.*grant your role"
    async with (
        dagwatch.open_client(broker.tls_url, **options) as client,
        dagwatch.open_admin(broker.tls_admin_url, **options) as admin,
    ):
        with pytest.raises(dagwatch.AuthError, match=words):
            async with client.open_watch(topic):
                pass
        # The first is a 401, as a bad token is, and the second a 403.
        for call in (lambda: admin.layout(topic), lambda: admin.split(topic, 0)):
            with pytest.raises(dagwatch.AuthError, match=words):
                await call()


async def test_the_command_line_logs_in_with_a_client_conf_or_with_options(broker, topic, tmp_path):
    def output(*arguments):
        done = run_dagwatch(*arguments, DAGWATCH_CONFIG=str(tmp_path / "client.conf"))
        assert "eyJ" not in done.stdout + done.stderr
        return done.returncode, done.stdout + done.stderr

    def as_holder_of(token):
        (tmp_path / "other.jwt").write_text(f"{token}\r\n", "utf-16")
        return "--token-file", tmp_path / "other.jwt", "--ca-file", broker.ca_file

    (tmp_path / "lines").write_text("paid\n")
    (tmp_path / "app.jwt").write_text(broker.token("app") + "\n")
    (tmp_path / "client.conf").write_text(
        f"brokerServiceUrl={broker.tls_url}/\n"
        f"webServiceUrl={broker.tls_admin_url}/\n"
        f"authPlugin={TOKEN_PLUGIN}\n"
        f"authParams={(tmp_path / 'app.jwt').as_uri()}\n"
        f"tlsTrustCertsFilePath={broker.ca_file}\n"
    )
    assert output("produce", topic, tmp_path / "lines") == (0, "1 sent, 0 failed\n")
    joining = ["--mode", "queue", "--subscription", "s", "--count", "1"]
    status, said = output("consume", topic, *joining)
    assert (status, said.startswith("paid\ncreated the subscription 's', and")) == (0, True), said
    status, said = output("topics", "split", topic, "0")
    assert (status, "grant your role" in said) == (1, True), said
    assert output("topics", "split", topic, "0", *as_holder_of(broker.token("admin")))[0] == 0
    status, said = output("watch", topic, *as_holder_of(broker.token("admin", -60)))
    assert (status, "the token expired at" in said) == (1, True), said


async def test_oauth2_outlasts_its_tokens_and_an_outage_of_the_issuer(
    broker, topic, events, caplog
):
    def renewals():
        return sum("renewed the credentials" in record.message for record in caplog.records)

    caplog.set_level(logging.DEBUG)
    trust = {"ssl_context": broker.authority.client()}
    with Issuer(
        ssl_context=broker.authority.server(), mint=lambda: broker.token("app", lifetime=BRIEF)
    ) as issuer:
        issuer.grant["expires_in"] = BRIEF - 1  # its `exp` is rounded down
        async with (
            dagwatch.open_client(
                broker.tls_url,
                admin_url=broker.tls_admin_url,
                token=issuer.login(**trust),
                on_event=events,
                **trust,
            ) as client,
            client.open_producer(topic, send_timeout=None) as producer,
            client.open_queue_consumer(topic, "work") as consumer,
        ):
            await until(lambda: events or renewals() >= 2)
            await producer.send(b"renewed")
            assert values(await take(consumer, 1)) == [b"renewed"]
            await consumer.commit()
            assert events == []

            issuer.on_get = issuer.on_post = lambda _: (503, "<html>down</html>")
            await until(lambda: issuer.url in (producer.statistics().waiting_for or ""))
            await producer.enqueue(b"kept")
            issuer.on_get = issuer.on_post = None
            assert values(await take(consumer, 1)) == [b"kept"]
    assert "eyJ" not in caplog.text
    assert "s3cret" not in caplog.text


async def test_pulsar_client_and_the_command_line_share_an_issuer_and_a_key_file(
    broker, topic, tmp_path
):
    pulsar = pytest.importorskip("pulsar")
    key, classic = tmp_path / "key.json", f"classic-{topic}"

    def send_with_pulsar_client():
        login = pulsar.AuthenticationOauth2(json.dumps(parameters))
        client = pulsar.Client(broker.url, authentication=login)
        try:
            client.create_producer(classic).send(b"paid")
        finally:
            client.close()

    with Issuer(path="/realms/prod", mint=lambda: broker.token("admin")) as issuer:
        key.write_text(issuer.key(), "utf-8")
        parameters = {
            "issuer_url": issuer.url,
            "private_key": key.as_uri(),
            "audience": "urn:pulsar",
            "scope": "read write",
        }
        await trio.to_thread.run_sync(send_with_pulsar_client)
        (tmp_path / "client.conf").write_text(
            f"brokerServiceUrl={broker.url}\n"
            f"authPlugin={OAUTH2_PLUGIN}\n"
            f"authParams={json.dumps(parameters)}\n"
        )
        done = run_dagwatch("consume", classic, "--count=1", "--config", tmp_path / "client.conf")
    assert (done.stdout, done.stderr) == ("paid\n", "")
    assert len(issuer.issued) >= 2
    assert issuer.posts[0].form == issuer.posts[-1].form
