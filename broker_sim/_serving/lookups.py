"""Who owns a log, and whether a classic topic exists."""

from dagwatch._protocol import schema
from dagwatch._protocol.codes import LookupResult, MetadataResult, ServerError

from .peer import Peer, parse_or_close


def look_up(peer: Peer, command: schema.Lookup) -> None:
    scheme, path = parse_or_close(command.topic)
    log = peer.cluster.logs.get(f"{scheme}://{path}")
    # A made-up name gets an owner too, so a lookup says nothing of existence.
    owner, result = peer.broker, LookupResult.CONNECT
    if log is not None and log.owner is not None:
        owner = log.owner
    elif log is not None:
        chosen = peer.broker if command.authoritative else peer.cluster.choose_broker()
        if chosen is None or chosen == peer.broker:
            log.owner = peer.broker
        else:
            owner, result = chosen, LookupResult.REDIRECT
    peer.send(
        schema.LookupResponse(
            request_id=command.request_id,
            response=result,
            brokerServiceUrl=peer.url_of(owner),
            brokerServiceUrlTls=peer.tls_url_of(owner),
            authoritative=True,
            # As a standalone broker does, and a cluster does not.
            proxy_through_service_url=len(peer.site.urls) == 1,
        )
    )


def count_partitions(peer: Peer, command: schema.PartitionedMetadata) -> None:
    partitions = peer.cluster.classic_partitions.get(parse_or_close(command.topic)[1])
    reply = schema.PartitionedMetadataResponse(request_id=command.request_id)
    if partitions is None and not command.metadata_auto_creation_enabled:
        reply.response, reply.error = MetadataResult.FAILED, ServerError.TopicNotFound
    else:
        reply.response, reply.partitions = MetadataResult.SUCCESS, partitions or 0
    peer.send(reply)
