"""Pulsar's OAuth 2 plugin in a `client.conf`."""

import base64
import json
import math
import sys
from pathlib import Path
from urllib.parse import quote

import pytest

import broker_sim
from tests.support.command_line import run
from tests.support.credentials import Authority
from tests.support.issuer import OAUTH2_PLUGIN, TOKENS, Issuer

LIST = "topics list --config client.conf"


@pytest.fixture
async def sim(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with broker_sim.open_simulator(tokens=dict.fromkeys(TOKENS, math.inf)) as sim:
        sim.create("t")
        yield sim


@pytest.fixture
def issuer(tmp_path):
    with Issuer() as issuer:
        (tmp_path / "my key.json").write_text(issuer.key(), "utf-8")
        yield issuer


def configure(sim, parameters, more=""):
    Path("client.conf").write_text(
        f"brokerServiceUrl={sim.pulsar_url}\nwebServiceUrl={sim.admin_url}\n"
        f"authPlugin={OAUTH2_PLUGIN}\n{more}\n"
        f"authParams={parameters if isinstance(parameters, str) else json.dumps(parameters)}\n"
    )


async def test_the_key_is_found_in_each_of_its_spellings(sim, issuer, tmp_path):
    file, text = tmp_path / "my key.json", issuer.key(issuer_url="https://outranked.invalid")
    encoded = base64.b64encode(text.encode()).decode()
    for key in [
        file.name,
        str(file),
        file.as_uri(),
        f"file:{file}",
        f"data:application/json;base64,{encoded}",
        f"data:application/json;base64,{encoded.rstrip('=')}",
        f"data:application/json,{quote(text)}",
    ]:
        wanted = {"audience": "urn:pulsar", "scope": "a b"}
        idle = {"type": "client_credentials", "connectTimeout": "PT10S"}
        configure(sim, {"privateKey": key, "issuerUrl": f"{issuer.url}/"} | wanted | idle)
        assert await run(LIST) == "topic://public/default/t\n"
        assert wanted.items() < issuer.posts[-1].form.items()


async def test_a_command_with_both_services_asks_for_one_token(sim, issuer):
    issuer.discovery_path = "/.well-known/ours"
    configure(sim, {"privateKey": "my key.json", "wellKnownMetadataPath": "/.well-known/ours"})
    await run("consume t --mode queue --subscription s --count 0 --config client.conf")
    assert len(issuer.posts) == 1


async def test_an_issuers_private_authority_is_its_own_or_the_clusters(sim, tmp_path):
    authority = Authority()
    authority.ca.cert_pem.write_to_path("ca.pem")
    identity = authority.certificate_for("app")
    identity.cert_chain_pems[0].write_to_path("me.pem")
    identity.private_key_pem.write_to_path("me.key")
    with Issuer(ssl_context=authority.server(verify_clients=True)) as issuer:
        (tmp_path / "key.json").write_text(issuer.key(), "utf-8")
        parameters = {"privateKey": "key.json", "tlsCertFile": "me.pem", "tlsKeyFile": "me.key"}
        configure(sim, parameters)
        assert 'with "trustCertsFilePath" in authParams' in await run(LIST, 1)
        configure(sim, parameters | {"trustCertsFilePath": "ca.pem"})
        await run(LIST)
        configure(sim, parameters, "tlsTrustCertsFilePath=ca.pem")
        await run(LIST)


async def test_each_mistake_is_named_and_no_secret_is_shown(sim, issuer, tmp_path):
    good = {"privateKey": "my key.json"}
    (tmp_path / "wrong.json").write_text(issuer.key(client_secret="wrong-s3cret"))
    (tmp_path / "bare.json").write_text(issuer.key(issuer_url=None), "utf-8")
    for parameters, status, words in [
        ({"privateKey": "wrong.json"}, 1, "check the client id and the client secret"),
        ({"privateKey": "bare.json"}, 2, 'authParams has no "issuerUrl"'),
        ({"privateKey": "client.conf"}, 2, "is not valid JSON"),
        ({"privateKey": "s3cret"}, 2, '"privateKey" in authParams: No such file'),
        ({"privateKey": "data:application/json;base64,s3cretabc"}, 2, "not valid base64"),
        ({"privateKey": "data:application/json,s3cret"}, 2, "is not valid JSON"),
        ({"issuerUrl": issuer.url}, 2, 'has no "privateKey"'),
        (good | {"issuerUrl": "issuer.invalid"}, 2, "must be https://"),
        (good | {"type": "device_code"}, 2, "must be client_credentials"),
        (good | {"tokenEndpointAuthMethod": "tls_client_auth"}, 2, "give --token-file"),
        (good | {"scope": ["a", "b"]}, 2, '"scope" in authParams must be a string'),
        (f"'{json.dumps(good)}'", 2, "no quotes around it"),
    ]:
        configure(sim, parameters)
        assert words in await run(LIST, status), parameters


async def test_a_missing_extra_is_named(sim, issuer, monkeypatch):
    monkeypatch.delitem(sys.modules, "dagwatch._net.auth.issuer", raising=False)
    monkeypatch.setitem(sys.modules, "authlib.oauth2", None)
    configure(sim, {"privateKey": "my key.json"})
    assert "dagwatch[oauth2]" in await run(LIST, 2)
