"""Runs `dagwatch doctor`, and the cures that it prints."""

import argparse
import json
import shlex
from typing import NamedTuple

from tests.support.command_line import invoke


class Finding(NamedTuple):
    check: str
    status: str
    message: str
    cure: str | None


class Findings(list):
    def of(self, check):
        (finding,) = (each for each in self if each.check == check)
        return finding

    def checks(self, status):
        return [each.check for each in self if each.status == status]


async def examine(arguments, status, **variables):
    done = await invoke(f"doctor --json {arguments}", status, **variables)
    return Findings(Finding(**json.loads(line)) for line in done.stdout.splitlines())


def urls_of(cluster):
    return f"--url {getattr(cluster, 'pulsar_url', cluster.url)} --admin-url {cluster.admin_url}"


async def apply(cure, rest):
    """For pulsar-admin, whose JVM takes seconds, `rest` makes the request that it would make."""
    program, *words = shlex.split(cure)
    if program == "dagwatch":
        await invoke(words)
        return
    assert program == "pulsar-admin"
    method, path, body = _request_of(_PULSAR_ADMIN.parse_args(words))
    await rest(method, path, b"" if body is None else json.dumps(body).encode())


_PULSAR_ADMIN = argparse.ArgumentParser(allow_abbrev=False)
for _name in (
    *("group", "verb", "where", "--admin-url", "--auth-plugin", "--auth-params"),
    *("--tls-trust-cert-path", "--time", "--size", "--ttl", "--messageTTL", "--type", "--limit"),
    *("--limitTime", "--policy", "--subscription", "--messageId"),
):
    _PULSAR_ADMIN.add_argument(_name)
_PULSAR_ADMIN.add_argument("--enable", action="store_true")


def _request_of(given):
    at = given.where.replace("://", "/") if "://" in given.where else f"namespaces/{given.where}"
    match given.group, given.verb:
        case "topicPolicies", "set-retention":
            minutes = int(given.time.removesuffix("d")) * 1440
            body = {"retentionTimeInMinutes": minutes, "retentionSizeInMB": int(given.size)}
            return "POST", f"{at}/retention", body
        case "namespaces", "set-message-ttl":
            return "POST", f"{at}/messageTTL", int(given.messageTTL)
        case "topicPolicies", "set-message-ttl":
            return "POST", f"{at}/messageTTL?messageTTL={given.ttl}", None
        case "namespaces" | "topicPolicies", "set-backlog-quota":
            limits = {"limitSize": int(given.limit or -1), "limitTime": int(given.limitTime or -1)}
            route = f"backlogQuota?backlogQuotaType={given.type}"
            return "POST", f"{at}/{route}", limits | {"policy": given.policy}
        case "namespaces", "set-subscription-expiration-time":
            return "POST", f"{at}/subscriptionExpirationTime", int(given.time)
        case "topicPolicies", "set-subscription-expiration-time":
            route = f"subscriptionExpirationTime?subscriptionExpirationTime={given.time}"
            return "POST", f"{at}/{route}", None
        case "namespaces", "set-deduplication":
            return "POST", f"{at}/deduplication", given.enable
        case "topicPolicies", "set-deduplication":
            return "POST", f"{at}/deduplicationEnabled", given.enable
        case "topics", "create-subscription" if given.messageId == "earliest":
            earliest = {"ledgerId": -1, "entryId": -1}
            return "PUT", f"{at}/subscription/{given.subscription}", earliest
    raise AssertionError(f"pulsar-admin has no {given.group} {given.verb}")
