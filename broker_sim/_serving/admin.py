"""Pulsar's admin REST service, as far as clients and tests use it.

The statuses are those of Pulsar 5.0.1, and some are surprising: a split that cannot be made, for
example, is answered with 500. Requests that need a topic's controller are redirected to its broker
with 307. `AdminCall` finds the route, and leaves policies, schemas and seeks to `*_routes.py`.
"""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qs, unquote

from .._model.cluster import Topic, skip_all
from .._model.errors import ChangeError, ConflictError, NoSuchTopicError, UnprocessableError
from .._model.log import Log
from .._model.names import partition_index
from .deployment import Deployment
from .documents import (
    classic_stats_document,
    segment_stats_document,
    stats_document,
    topic_document,
)
from .http import DONE, NO_ROUTE, Request, Response, failure, internal_error
from .policy_routes import NAMESPACE_ROUTES, TOPIC_ROUTES, PolicyRoute, changes_in
from .schema_routes import answer_schema_call
from .seek_routes import answer_segment_call, seek_logs, seek_topic
from .settings_documents import backlog_quotas, runtime_configuration


class AdminCall:
    """One request to one broker's admin port. `respond` carries it out."""

    def __init__(self, deployment: Deployment, broker: int, request: Request) -> None:
        self._deployment, self._cluster, self._broker = deployment, deployment.cluster, broker
        self._request = request
        path, _, query = request.target.partition("?")
        self._parts = unquote(path).strip("/").split("/")
        self._query = parse_qs(query)

    def respond(self) -> Response:
        request = self._request
        kind, _, token = request.authorization.partition(b" ")
        if not self._deployment.tokens.accept(token if kind == b"Bearer" else b""):
            return Response(401)
        if request.body and not request.content_type.startswith("application/json"):
            return failure(415, "HTTP 415 Unsupported Media Type")
        try:
            return self._route()
        except NoSuchTopicError as error:
            return failure(404, str(error))
        except ConflictError as error:
            return failure(409, str(error))
        except UnprocessableError as error:
            return failure(422, str(error))
        except ChangeError as error:
            return failure(412, str(error))
        except (ValueError, RecursionError) as error:
            return failure(400, str(error))

    def _route(self) -> Response:
        method = self._request.method
        match self._parts:
            case ["admin", "v2", "scalable", tenant, namespace] if method == "GET":
                return self._list(f"{tenant}/{namespace}")
            case ["admin", "v2", "scalable", tenant, namespace, topic, *rest]:
                return self._scalable(f"{tenant}/{namespace}/{topic}", [method, *rest])
            case ["admin", "v2", "persistent", tenant, namespace, *rest] if method == "GET" and (
                rest in ([], ["partitioned"])
            ):
                return self._list_classic(f"{tenant}/{namespace}", partitioned=bool(rest))
            case ["admin", "v2", "persistent", tenant, namespace, topic, *rest]:
                return self._classic(f"{tenant}/{namespace}/{topic}", [method, *rest])
            case ["admin", "v2", "segments", tenant, namespace, topic, segment, *rest]:
                name = f"segment://{tenant}/{namespace}/{topic}/{segment}"
                publish_ms = int(self._parameter("timestamp", "0"))
                return answer_segment_call(self._deployment, name, [method, *rest], publish_ms)
            case ["admin", "v2", "schemas", tenant, namespace, topic, *rest]:
                return self._schemas(f"{tenant}/{namespace}/{topic}", [method, *rest])
            case ["admin", "v2", "namespaces", tenant, namespace, *rest]:
                return self._namespace(f"{tenant}/{namespace}", [method, *rest])
            case ["admin", "v2", "brokers", "configuration", "runtime"] if method == "GET":
                return Response(200, runtime_configuration(self._cluster))
        return NO_ROUTE

    def _namespace(self, namespace: str, call: list[str]) -> Response:
        cluster = self._cluster
        match call:
            case ["PUT"]:
                pass  # every namespace exists
            case ["PUT", "unload"]:
                for log in cluster.logs.values():
                    if log.namespace == namespace:
                        log.unload()
            case ["POST", "deduplication"]:
                enabled = json.loads(self._request.body) is True
                cluster.deduplication_by_namespace[namespace] = enabled
            case ["GET", "deduplication"]:
                return Response(200, cluster.deduplication_by_namespace.get(namespace))
            case ["GET", "backlogQuotaMap"]:
                return Response(200, backlog_quotas(cluster, namespace))
            case [_, name] if name in NAMESPACE_ROUTES:
                return self._policy(namespace, name, NAMESPACE_ROUTES[name])
            case _:
                return NO_ROUTE
        return DONE

    def _list(self, namespace: str) -> Response:
        filters = [text.partition("=") for text in self._query.get("property", [])]
        if not all(equals for _, equals, _ in filters):
            return failure(412, "A property filter must be key=value")
        names = self._cluster.names_in(namespace, {key: value for key, _, value in filters})
        return Response(200, sorted(names))

    def _list_classic(self, namespace: str, *, partitioned: bool) -> Response:
        """List the partitioned topics, or else the partitions and the topics without any."""
        cluster, names = self._cluster, list(self._cluster.logs)
        if partitioned:
            names = [f"persistent://{path}" for path, n in cluster.classic_partitions.items() if n]
        prefix = f"persistent://{namespace}/"
        return Response(200, sorted(name for name in names if name.startswith(prefix)))

    def _scalable(self, path: str, call: list[str]) -> Response:
        cluster = self._cluster
        match call:
            case ["GET"]:
                return Response(200, topic_document(cluster.topic(path)))
            case ["PUT"]:
                segments = int(self._parameter("numInitialSegments", "1"))
                cluster.create(path, segments, self._properties())
            case ["DELETE"]:
                cluster.delete(path, force=self._parameter("force", "false") == "true")
            case ["GET", "segments", n, "stats"] if n.isdecimal():
                if int(n) not in cluster.topic(path).lineage.segments:
                    return failure(404, f"Segment {n} not found in scalable topic topic://{path}")
                log = cluster.log_of(path, int(n))
                return Response(200, segment_stats_document(self._deployment, log))
            case ["POST", "migrate"]:
                cluster.migrate(path)
            case ["GET", "autoScalePolicy"]:
                return Response(200, cluster.topic(path).auto_scale_policy)
            case ["POST", "autoScalePolicy"]:
                cluster.topic(path).auto_scale_policy = self._object()
            case ["DELETE", "autoScalePolicy"]:
                cluster.topic(path).auto_scale_policy = None
            case _:
                action = self._controller_action(path, call)
                return self._at_controller(path, call, action) if action else NO_ROUTE
        return DONE

    def _controller_action(self, path: str, call: list[str]) -> Callable[[Topic], object] | None:
        """What a request asks the topic's controller to do, or None if there is no such route."""
        cluster, kind = self._cluster, self._parameter("type", "STREAM")
        match call:
            case ["POST", "split", n] if n.isdecimal():
                return lambda _: cluster.change(path, lambda lineage: lineage.split(int(n)))
            case ["POST", "merge", a, b] if a.isdecimal() and b.isdecimal():
                return lambda _: cluster.change(path, lambda lineage: lineage.merge(int(a), int(b)))
            case ["POST", "rebucket", n] if n.isdecimal():
                buckets = int(self._parameter("bucketCount", "0"))
                return lambda _: cluster.change(
                    path, lambda lineage: lineage.rebucket(int(n), buckets)
                )
            case ["PUT", "subscriptions", name] if kind in ("QUEUE", "STREAM"):
                return lambda _: cluster.register(path, name, kind)
            case ["DELETE", "subscriptions", name]:
                return lambda _: cluster.unregister(path, name)
            case ["POST", "subscriptions", name, "seek"]:
                publish_ms = int(self._parameter("timestamp", "0"))
                return lambda topic: seek_topic(self._deployment, topic, name, publish_ms)
            case ["POST", "subscriptions", name, "skip-all"]:
                return lambda _: skip_all(cluster.logs_of(path).values(), name)
            case ["GET", "stats"]:
                return self._stats
        return None

    def _at_controller(
        self, path: str, call: list[str], action: Callable[[Topic], object]
    ) -> Response:
        """Run the action if this broker is the topic's controller, and otherwise redirect."""
        topic = self._cluster.topics.get(path)
        if topic is None:
            return internal_error(f"Failed to initialize controller for topic://{path}")
        controller = self._cluster.elect_controller(topic)
        if controller is not None and controller != self._broker:
            return Response(
                307,
                location=self._deployment.internal_urls[controller]["http"] + self._request.target,
            )
        try:
            document = action(topic)
        except ChangeError as error:
            if call[1] == "rebucket":
                raise
            return internal_error(str(error))
        return DONE if document is None else Response(200, document)

    def _stats(self, topic: Topic) -> dict[str, Any]:
        # A topic without a setting is said not to scale, since none does here.
        policy = {"enabled": False} | (topic.auto_scale_policy or {})
        return stats_document(self._deployment, topic) | {"autoScale": {"policy": policy}}

    def _classic(self, path: str, call: list[str]) -> Response:
        cluster = self._cluster
        match call:
            case ["GET", "partitions"] if path in cluster.classic_partitions:
                return Response(200, {"partitions": cluster.classic_partitions[path]})
            case ["GET", "partitions"]:
                return failure(404, f"Topic persistent://{path} not found")
            case ["GET", "stats" | "partitioned-stats" as route]:
                partitioned = route == "partitioned-stats"
                if partitioned != bool(cluster.classic_partitions.get(path)):
                    kind = "Partitioned Topic" if partitioned else "Topic"
                    return failure(404, f"{kind} persistent://{path} not found")
                logs = cluster.classic_logs_of(path)
                return Response(200, classic_stats_document(self._deployment, logs, partitioned))
            case ["GET", "subscriptions"]:
                logs = cluster.classic_logs_of(path)
                return Response(200, sorted({name for log in logs for name in log.cursors}))
            case ["PUT"]:
                cluster.create_classic(path, 0)
            case ["PUT", "partitions"]:
                cluster.create_classic(path, int(self._request.body))
            case ["POST", "partitions"]:
                cluster.add_partitions(path, int(self._request.body))
            case ["POST", "subscription", name, "resetcursor", publish_ms]:
                logs = self._subscribed_logs(path, name)
                return seek_logs(self._deployment, logs, name, int(publish_ms))
            case ["POST", "subscription", name, "skip_all"]:
                skip_all(self._subscribed_logs(path, name), name)
            case ["GET", "backlogQuotaMap"]:
                cluster.classic_logs_of(path)
                return Response(200, backlog_quotas(cluster, f"persistent://{path}"))
            case ["GET", "deduplicationEnabled"]:  # here no topic has this policy of its own
                cluster.classic_logs_of(path)
                return Response(200)
            case [_, name] if name in TOPIC_ROUTES:
                if partition_index(path) is not None:
                    return failure(412, "Not allowed to set/get topic policy for a partition")
                cluster.classic_logs_of(path)
                return self._policy(f"persistent://{path}", name, TOPIC_ROUTES[name])
            case ["DELETE"] | ["DELETE", "partitions"]:
                cluster.delete_classic(path)
            case _:
                return NO_ROUTE
        return DONE

    def _schemas(self, path: str, call: list[str]) -> Response:
        scheme = "topic" if path in self._cluster.topics else "persistent"
        strategy = self._cluster.policies_of(f"{scheme}://{path}").schema_compatibility_strategy
        history, force = self._cluster.schemas.of(path), self._parameter("force", "") == "true"
        return answer_schema_call(history, strategy, call, self._request, force=force)

    def _subscribed_logs(self, path: str, subscription: str) -> list[Log]:
        logs = [log for log in self._cluster.classic_logs_of(path) if subscription in log.cursors]
        if not logs:
            reason = f"Subscription {subscription} not found for topic persistent://{path}"
            raise NoSuchTopicError(reason)
        return logs

    def _policy(self, scope: str, name: str, route: PolicyRoute) -> Response:
        if self._request.method == route.method:
            text = self._parameter(name, "") if route.in_query else self._request.body
            self._cluster.set_policies(scope, changes_in(route, json.loads(text)))
        elif self._request.method == "DELETE" and route.has_delete:
            self._cluster.set_policies(scope, dict.fromkeys(route.names))
        elif self._request.method == "GET" and route.show:
            value = self._cluster.policies_set_on(scope).get(route.names[0])
            return Response(200, None if value is None else route.show(value))
        else:
            return NO_ROUTE
        return DONE

    def _parameter(self, name: str, default: str) -> str:
        return self._query.get(name, [default])[0]

    def _object(self) -> dict[str, Any]:
        document = json.loads(self._request.body or b"{}")
        if not isinstance(document, dict):
            raise ValueError("The body must be a JSON object")
        return document

    def _properties(self) -> dict[str, str]:
        return {key: str(value) for key, value in self._object().items()}
