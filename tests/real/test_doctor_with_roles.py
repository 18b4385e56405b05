"""`dagwatch doctor` on a broker with TLS, roles and no acks inside batches, and through a proxy."""

import json
import secrets

import pytest

from dagwatch._model.addresses import parse_admin_url
from dagwatch._net.http import HttpClient
from tests.support.credentials import Authority
from tests.support.doctor import apply, examine, urls_of
from tests.support.proxy import StandInProxy

pytestmark = [pytest.mark.pulsar, pytest.mark.xdist_group("strict")]

POLICIES = ["retention", "message TTL", "size quota", "age quota", "expiry", "deduplication"]


@pytest.fixture
def broker(strict_standalone):
    return strict_standalone


async def rest(broker, method, path, body):
    http = HttpClient(parse_admin_url(broker.admin_url), 30, 30)
    response = await http.request(method, f"/admin/v2/{path}", json.dumps(body).encode())
    assert response.status < 300, response


@pytest.fixture
async def namespace(broker):
    """Its tenant's administrator is "owner", and "billing" may use its topic t."""
    tenant = f"doctor-{secrets.token_hex(6)}"
    about = {"adminRoles": ["owner"], "allowedClusters": ["standalone"]}
    await rest(broker, "PUT", f"tenants/{tenant}", about)
    await rest(broker, "PUT", f"namespaces/{tenant}/eu", {"bundles": {"numBundles": 1}})
    await rest(broker, "POST", f"namespaces/{tenant}/eu/permissions/billing", ["consume"])
    await rest(broker, "PUT", f"scalable/{tenant}/eu/t", {})
    return f"{tenant}/eu"


@pytest.fixture
def login(broker, tmp_path):
    def options(role, lifetime=3600):
        (tmp_path / role).write_text(broker.token(role, lifetime))
        urls = f"--url {broker.tls_url} --admin-url {broker.tls_admin_url}"
        return f"{urls} --ca-file {broker.ca_file} --token-file {tmp_path / role}"

    return options


async def test_each_role_is_told_what_it_could_not_check(broker, namespace, login):
    await rest(broker, "POST", f"namespaces/{namespace}/messageTTL", 60)
    await rest(broker, "PUT", f"scalable/{namespace}/t/subscriptions/work", {})
    topic = f"{namespace}/t"

    findings = await examine(f"{topic} {login('admin')}", 1)
    assert findings.checks("risk") == ["message TTL", "deduplication", "batch acks"]
    assert findings.of("batch acks").cure == "acknowledgmentAtBatchIndexLevelEnabled=true"
    assert "eyJ" not in str(findings)

    findings = await examine(f"{topic} {login('owner')}", 1)
    assert findings.checks("risk") == ["message TTL"]
    assert "it takes a superuser" in findings.of("deduplication").message

    findings = await examine(f"{topic} {login('billing')}", 0)
    assert findings.checks("unchecked") == [
        *POLICIES,
        "batch acks",
        "subscriptions",
        "dead letters",
    ]
    assert "it takes a tenant's administrator" in findings.of("message TTL").message
    await apply(findings.of("subscriptions").cure, None)

    findings = await examine(f"{topic} {login('stranger')}", 1)
    assert findings.checks("broken") == ["watch"]
    assert findings.checks("ok") == ["name", "TCP", "TLS", "handshake", "token"]
    findings = await examine(login("billing"), 0)
    assert "name one of your topics" in findings.of("watch").message


async def test_a_wrong_port_scheme_authority_token_or_listener(broker, namespace, login, tmp_path):
    Authority().ca.cert_pem.write_to_path(tmp_path / "other.pem")
    plain, tls, web = (url.split("//")[1] for url in (broker.url, broker.tls_url, broker.admin_url))
    for options, breaks, words in [
        (f"--url pulsar://{web}", ["handshake"], "HTTP port"),
        (f"--url pulsar://{tls}", ["handshake"], "pulsar+ssl://"),
        (f"--url pulsar+ssl://{plain}", ["TLS"], "did not answer in TLS"),
        (f"--admin-url http://{plain}", ["admin"], "HTTP port"),
        (f"{login('admin')} --ca-file {tmp_path}/other.pem", ["TLS", "admin"], "--ca-file"),
        # Over HTTP this broker takes the bearer of an expired token for the anonymous role.
        (login("late", -60), ["token"], "expired at"),
        (f"--url {broker.url} --listener nowhere", ["lookup"], "--listener"),
    ]:
        findings = await examine(f"{namespace}/t {options}", 1)
        assert findings.checks("broken") == breaks, findings
        assert all(words in findings.of(check).message for check in breaks), findings


async def test_a_missing_namespace_is_a_break(broker):
    findings = await examine(f"public/missing {urls_of(broker)}", 1)
    assert findings.checks("broken") == ["lookup"]
    assert findings.of("lookup").message == "there is no namespace public/missing"
    assert "batch acks" in findings.checks("unchecked")


async def test_through_a_proxy(broker, namespace):
    # A topic has no controller until one is needed.
    await rest(broker, "PUT", f"scalable/{namespace}/t/subscriptions/work", {})
    behind = [[url.split("//")[1]] for url in (broker.url, broker.admin_url)]
    with StandInProxy(*behind) as proxy:
        findings = await examine(f"{namespace}/t {urls_of(proxy)}", 1)
    assert {"proxy", "lookup", "controller"} <= set(findings.checks("ok"))
    assert findings.checks("risk") == ["deduplication", "batch acks"]
    assert not proxy.unserved
