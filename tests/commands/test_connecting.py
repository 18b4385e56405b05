"""`--token-file`, `--ca-file` and `--config`, against a simulator that wants TLS and a token."""

import json
import math
import os
import shlex
import ssl
from functools import partial
from pathlib import Path

import pytest
import trio
from click.testing import CliRunner
from cryptography.hazmat.primitives import serialization

import broker_sim
from dagwatch._cli import main
from tests.support.credentials import TLS_PLUGIN, TOKEN_PLUGIN, Authority
from tests.support.processes import BIN, read_line, started

TOKEN, NEXT_TOKEN = "first-s3cret", "second-s3cret"
JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhIn0.s3cret"
LISTING = "topic://public/default/t\n"


@pytest.fixture(autouse=True)
def authority(tmp_path, monkeypatch):
    """Its `ca.pem` and a good `token.txt` lie in the current directory."""
    for name in [name for name in os.environ if name.startswith("DAGWATCH_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    authority = Authority()
    authority.ca.cert_pem.write_to_path("ca.pem")
    save("token.txt", f"{TOKEN}\n")
    return authority


@pytest.fixture
async def sim(authority):
    tokens = dict.fromkeys([TOKEN, NEXT_TOKEN], math.inf)
    async with broker_sim.open_simulator(ssl_context=authority.server(), tokens=tokens) as sim:
        sim.create("t")
        yield sim


def save(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))


def conf_for(sim, **changes):
    """With the idle settings of the file that Pulsar ships."""
    settings = {
        "webServiceUrl": f"{sim.admin_url}/",
        "brokerServiceUrl": f"{sim.pulsar_url}/",
        "authPlugin": TOKEN_PLUGIN,
        "authParams": "file:token.txt",
        "tlsAllowInsecureConnection": "false",
        "tlsEnableHostnameVerification": "false",
        "tlsTrustCertsFilePath": "ca.pem",
        "tlsKeyFilePath": "",
        "useKeyStoreTls": "false",
        "tlsTrustStoreType": "JKS",
    }
    return "".join(f"{k}={v}\n" for k, v in (settings | changes).items() if v is not None)


async def run(command, status=0, **variables):
    """In a thread, since a process for each would take most of these tests' time."""
    invoke = partial(CliRunner().invoke, env=variables, catch_exceptions=False)
    done = await trio.to_thread.run_sync(invoke, main, shlex.split(command))
    assert done.exit_code == status, done.output
    assert "s3cret" not in done.output
    return done.stderr if status else done.stdout


async def test_every_command_works_from_a_client_conf(sim):
    save("client.conf", conf_for(sim))
    save("lines", "paid\n")
    for command in [
        "topics create u",
        "topics split u 0",
        "topics merge u 1 2",
        "topics list",
        "subscriptions create u s",
        "subscriptions list u",
        "lag u",
        "subscriptions delete u s",
        "watch u --once",
        "topics delete u",
        "produce t lines",
    ]:
        assert await run(f"{command} --config client.conf")
    joining = "consume t --mode stream --subscription s --count 1 --config client.conf"
    consumed = await trio.run_process([BIN / "dagwatch", *joining.split()], capture_stdout=True)
    assert consumed.stdout == b"paid\n"
    assert "exists as a stream" in await run("subscriptions create t s --config client.conf", 1)
    assert f"on {sim.pulsar_url}" in await run("demo --config client.conf")


@pytest.mark.parametrize(
    ("flag", "key"),
    [
        ("--url", "brokerServiceUrl"),
        ("--admin-url", "webServiceUrl"),
        ("--token-file", "authParams"),
        ("--ca-file", "tlsTrustCertsFilePath"),
    ],
)
async def test_a_flag_outranks_its_variable_and_that_outranks_the_file(sim, flag, key):
    good = {"--url": sim.url, "--admin-url": sim.admin_url, "--token-file": "token.txt"}
    good = good.get(flag, "ca.pem")
    variable = "DAGWATCH" + flag[1:].replace("-", "_").upper()
    command = "watch t --once" if flag == "--url" else "topics list"
    save("client.conf", conf_for(sim, **{key: "file:wrong"}))
    run_it = partial(run, DAGWATCH_CONFIG="client.conf")
    assert "wrong" in await run_it(command, 2)
    await run_it(command, **{variable: good})
    await run_it(command, 2, **{variable: "wrong"})
    await run_it(f"{command} {flag} {good}", **{variable: "wrong"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
async def test_files_are_read_as_people_save_them(sim, encoding):
    def as_saved(text):
        return "\r\n".join(f" {line} \t" for line in text.splitlines())

    save("client.conf", as_saved(conf_for(sim).replace("=", " = ") + "# für uns"), encoding)
    save("token.txt", f" {TOKEN} \r\n\r\n", encoding)
    save("ca.pem", as_saved("# für uns\n" + await trio.Path("ca.pem").read_text()), encoding)
    assert await run("topics list --config client.conf") == LISTING


async def test_a_token_is_found_in_each_of_its_spellings(sim, tmp_path):
    save("my token", TOKEN)
    for parameters in [
        TOKEN,
        f"token:{TOKEN}",
        rf"token\:{TOKEN}",
        json.dumps({"token": TOKEN}),
        (tmp_path / "my token").as_uri(),
        f"file:{tmp_path}/my token",
        "env:MY_TOKEN",
    ]:
        save("client.conf", conf_for(sim, authParams=parameters))
        assert await run("topics list --config client.conf", MY_TOKEN=TOKEN) == LISTING


async def test_the_older_service_url_counts_for_the_service_of_its_scheme(sim):
    none = {"webServiceUrl": None, "brokerServiceUrl": None}
    save("client.conf", conf_for(sim, **none, serviceUrl=sim.admin_url))
    assert await run("topics list --config client.conf") == LISTING
    assert "has no brokerServiceUrl" in await run("watch t --config client.conf", 2)


async def test_a_token_can_come_through_a_pipe(sim):
    reading, writing = os.pipe()
    os.write(writing, TOKEN.encode())
    os.close(writing)
    try:
        options = f"--admin-url {sim.admin_url} --ca-file ca.pem --token-file /dev/fd/{reading}"
        assert await run(f"topics list {options}") == LISTING
    finally:
        os.close(reading)


async def test_a_running_command_takes_up_a_replaced_token_even_if_the_file_was_gone_a_while(sim):
    async def next_event(kind):
        while (line := json.loads(await read_line(watch.stdout)))["event"] != kind:
            assert "s3cret" not in str(line)
        return line

    options = ["--url", sim.pulsar_url, "--ca-file", "ca.pem", "--token-file", "token.txt"]
    async with started(BIN / "dagwatch", "watch", "t", "--json", *options) as watch:
        await next_event("layout")
        os.remove("token.txt")
        sim.expire_token(TOKEN)
        assert "named by --token-file: No such file" in (await next_event("reconnecting"))["cause"]
        save("token.txt", NEXT_TOKEN)
        await next_event("reconnected")


async def test_a_client_certificate_is_found_in_each_of_its_spellings(authority):
    identity = authority.certificate_for("app")
    identity.cert_chain_pems[0].write_to_path("me.pem")
    identity.private_key_pem.write_to_path("me.key")
    by_plugin = {"authPlugin": TLS_PLUGIN}
    async with broker_sim.open_simulator(ssl_context=authority.server(verify_clients=True)) as sim:
        save("client.conf", conf_for(sim))
        await run("topics list --config client.conf", 1)
        for settings in [
            by_plugin | {"authParams": "tlsCertFile:me.pem, tlsKeyFile:me.key"},
            by_plugin | {"authParams": '{"tlsCertFile": "me.pem", "tlsKeyFile": "me.key"}'},
            {"tlsCertificateFilePath": "me.pem", "tlsKeyFilePath": "me.key"},
        ]:
            save("client.conf", conf_for(sim, **settings))
            await run("topics list --config client.conf")


async def test_a_setting_that_cannot_be_honoured_is_refused_by_name(sim, authority):
    identity = authority.certificate_for("app")
    identity.cert_chain_pems[0].write_to_path("me.pem")
    locked = serialization.load_pem_private_key(
        identity.private_key_pem.bytes(), None
    ).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"password"),
    )
    save("locked.key", locked.decode())
    mine, store = {"tlsCertificateFilePath": "me.pem"}, {"useKeyStoreTls": "true"}
    plain = sim.pulsar_url.replace("+ssl", "")
    for settings, words in [
        ({"authPlugin": "org.example.OAuth2"}, "give --token-file"),
        ({"authParams": ""}, "authParams in client.conf is empty"),
        ({"authParams": f'"token:{TOKEN}"'}, "a quote"),
        ({"authParams": f'{{"token": "{TOKEN}"'}, "not valid JSON"),
        ({"authParams": "env:NO_SUCH_VARIABLE"}, "the variable named by authParams"),
        ({"authParams": rf"token:{TOKEN}\user"}, "each backslash twice"),
        ({"tlsTrustCertsFilePath": r"C:\trust.pem"}, "each backslash twice"),
        ({"tlsTrustCertsFilePath": "token.txt"}, "no certificate in PEM form"),
        ({"tlsTrustCertsFilePath": os.devnull}, "no certificate in PEM form"),
        ({"tlsAllowInsecureConnection": "True"}, "always verifies"),
        (store | {"tlsTrustStorePath": "a.jks"}, "tlsTrustStorePath names a Java key store"),
        (store | {"tlsKeyStorePath": "a.jks"}, "tlsKeyStorePath names a Java key store"),
        ({"proxyServiceUrl": sim.pulsar_url}, "cannot route by SNI"),
        ({"authPlugin": TLS_PLUGIN}, "tlsCertFile:PATH,tlsKeyFile:PATH"),
        ({"authPlugin": TLS_PLUGIN, "brokerServiceUrl": plain}, "is not encrypted"),
        (mine, "set both"),
        (mine | {"tlsKeyFilePath": "missing"}, "No such file"),
        (mine | {"tlsKeyFilePath": "ca.pem"}, "belong together"),
        (mine | {"tlsKeyFilePath": "locked.key"}, "locked.key is encrypted"),
        ({"brokerServiceUrl": sim.admin_url}, "client.conf: brokerServiceUrl 'https://"),
        ({"brokerServiceUrl": f"{sim.pulsar_url} # ours"}, "a comment follows brokerServiceUrl"),
        ({"brokerServiceUrl": ""}, "has no brokerServiceUrl; add it, or give --url"),
    ]:
        save("client.conf", conf_for(sim, **settings))
        assert words in await run("watch t --once --config client.conf", 2), settings


async def test_a_setting_that_is_outranked_or_idle_is_not_refused(sim):
    unusable = {"authPlugin": "org.example.OAuth2", "tlsAllowInsecureConnection": "true"}
    save("client.conf", conf_for(sim, **unusable, brokerServiceUrl="nonsense"))
    command = "topics list --config client.conf --token-file token.txt"
    assert await run(f"{command} --ca-file ca.pem") == LISTING
    async with broker_sim.open_simulator() as plain:
        assert await run(f"{command} --admin-url {plain.admin_url}") == ""


@pytest.mark.parametrize("service", ["broker", "admin"])
async def test_a_mistake_names_the_option_that_mends_it_and_never_the_token(sim, service):
    url = sim.pulsar_url if service == "broker" else sim.admin_url
    command = "watch t --once --url" if service == "broker" else "topics list --admin-url"
    plain = url.replace("+ssl", "").replace("https", "http")
    save("wrong.txt", "wrong-s3cret")
    save("two.txt", f"{TOKEN}\n{NEXT_TOKEN}\n")
    save(
        "ca.der",
        ssl.PEM_cert_to_DER_cert(await trio.Path("ca.pem").read_text()).decode("latin-1"),
        "latin-1",
    )
    for options, status, words in [
        (f"{url} --token-file token.txt", 1, "that signed it with --ca-file"),
        (f"{url} --ca-file ca.pem", 1, "pass one with --token-file"),
        (f"{url} --ca-file ca.pem --token-file wrong.txt", 1, "token is whole"),
        (f"{url} --token-file two.txt", 2, "must hold just the token"),
        (f"{url} --token-file {TOKEN}", 2, "named by --token-file: No such file"),
        (f"{url} --token-file .", 2, "Is a directory"),
        (f"{url} --ca-file ca.der", 2, "a DER file can be converted"),
        (f"{url} --config token.txt", 2, "is not a client.conf"),
        (f"{url} --config /dev/zero", 2, "is it the right file"),
        (f"{url} --config {JWT}", 2, "<hidden>"),
        (f"{url} public/default {JWT}", 2, "<hidden>"),
        (f"{url}?token={TOKEN}", 2, "url must hold no credentials"),
        (f"{plain} --ca-file ca.pem", 2, "--ca-file would have no effect"),
        (plain, 1, "expects TLS"),
    ]:
        assert words in await run(f"{command} {options}", status), options


async def test_a_wrong_port_or_scheme_is_explained():
    async with broker_sim.open_simulator(strict=False) as sim:
        broker, http = (url.partition("://")[2] for url in (sim.pulsar_url, sim.admin_url))
        for command, status, words in [
            (f"watch t --url pulsar://{http}", 1, "HTTP port"),
            (f"watch t --url pulsar+ssl://{broker}", 1, "did not answer in TLS"),
            (f"watch t --url {broker}", 2, f"--url '{broker}' must start with pulsar://"),
            (f"lag t --admin-url pulsar://{broker}", 2, "must start with http://"),
            (f"lag t --admin-url http://{broker}", 1, "HTTP port"),
        ]:
            assert words in await run(command, status), command
        assert "DAGWATCH_URL 'http://" in await run("watch t", 2, DAGWATCH_URL=sim.admin_url)
