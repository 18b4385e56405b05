"""What producers and consumers both need of a topic: its layout, and sessions on its segments.

dag_watch         The session that follows a topic's layout.
namespace_watch   The session that follows a namespace's topics.
watches           The public `Watch` and `NamespaceWatch`, on those two.
segment           The base of every session on one segment.
readers           Temporary readers, which look into a segment without a subscription.
writers           Finds the schema that a message was written with.
"""
