"""The admin service's seeks: on a scalable topic, on one segment, and on a classic topic."""

from .._model.cluster import Topic, seek_classic, seek_scalable, skip_all
from .._model.errors import ChangeError
from .._model.log import Log
from .deployment import Deployment
from .http import DONE, NO_ROUTE, Response, failure, internal_error


def seek_topic(deployment: Deployment, topic: Topic, subscription: str, publish_ms: int) -> None:
    path, segments = topic.lineage.path, topic.lineage.segments
    logs = deployment.cluster.logs_of(path)
    searched = [log for n, log in logs.items() if (segments[n].sealed_ms or 0) > publish_ms]
    try:
        seek_scalable(deployment.cluster, path, subscription, publish_ms)
    finally:
        _require_ledgers(deployment, searched, subscription)


def seek_logs(
    deployment: Deployment, logs: list[Log], subscription: str, publish_ms: int
) -> Response:
    try:
        seek_classic(logs, subscription, publish_ms)
        _require_ledgers(deployment, logs, subscription)
    except ChangeError as error:
        return internal_error(str(error))
    return DONE


def answer_segment_call(
    deployment: Deployment, name: str, call: list[str], publish_ms: int
) -> Response:
    """Carry out a call under `/admin/v2/segments`, which Pulsar offers to superusers only."""
    match call:
        case ["POST", "subscription", subscription, "seek" | "skip-all" as route]:
            log = deployment.cluster.logs.get(name)
        case _:
            return NO_ROUTE
    if log is None:
        return failure(503, f"Segment topic not loaded: {name}")
    if subscription not in log.cursors:
        return failure(404, f"Subscription not found on segment: {subscription}")
    if route == "seek":
        return seek_logs(deployment, [log], subscription, publish_ms)
    skip_all([log], subscription)
    return DONE


def _require_ledgers(deployment: Deployment, searched: list[Log], subscription: str) -> None:
    """Fail a seek after which Pulsar lets no consumer attach to a log until the next unload."""
    for log in searched:
        if log.ledgers.has_no_ledger and subscription in log.cursors:
            deployment.report(
                f"a seek on {log.name}, which is sealed, empty and loaded anew, "
                "makes Pulsar 5.0.1 keep the subscription fenced"
            )
            raise ChangeError("null")  # the message of Pulsar's exception
