"""`dagwatch topics`. Its commands `show` and `retention` have modules of their own."""

import click

from ..._admin.client import Admin
from ..._admin.stalls import enumerate_briefly
from ..._model.errors import AdminError, AuthError
from ..._model.names import TopicName
from ..connect import ADMIN, Cluster, connects_to
from ..finding import find_stats, find_topic
from ..output import examples, json_option, one_line, print_layout, print_line, warn
from .asking import confirm, if_permitted
from .retention import retention
from .show import show

_SEGMENT_ID = click.IntRange(min=0)
_SETTINGS = {"on": True, "off": False, "default": None}
# By whether a setting is inherited, which a role that may only consume cannot find out.
_SOURCES = {True: " (the namespace's or the broker's default)", False: " (the topic's policy)"}


@click.group(
    commands=[retention, show],
    epilog=examples("dagwatch topics create orders", "dagwatch topics split orders 0"),
)
def topics() -> None:
    """List, show, create, change and delete topics."""


@topics.command(
    "list",
    epilog=examples(
        "dagwatch topics list", "dagwatch topics list shop/eu --config client.conf --json"
    ),
)
@click.argument("namespace", default="public/default")
@click.option("--scalable", is_flag=True, help="Leave out the classic topics.")
@connects_to(ADMIN)
@json_option
def list_(namespace: str, scalable: bool, cluster: Cluster, as_json: bool) -> None:
    """List the topics of NAMESPACE, by default public/default.

    Scalable ones come first, as topic://..., and then classic ones, as persistent://...
    """

    async def fetch(admin: Admin) -> list[str]:
        names = await admin.topics(namespace)
        try:
            classic = [] if scalable else await admin._classic_topics(namespace)
        except (AdminError, AuthError) as error:
            warn(f"classic topics are not listed: {error}")
            return names
        # A migrated topic keeps its classic name for as long as its partitions are stored.
        migrated = {name.replace("topic://", "persistent://", 1) for name in names}
        return names + [name for name in classic if name not in migrated]

    for name in cluster.ask_admin(fetch):
        facts = {"topic": name, "classic": name.startswith("persistent://")}
        print_line(one_line(name), facts, as_json=as_json)


@topics.command(
    epilog=examples(
        "dagwatch topics create orders", "dagwatch topics create shop/eu/orders --segments 4"
    )
)
@click.argument("topic")
@click.option("--segments", default=1, show_default=True, help="How many to start with.")
@connects_to(ADMIN)
@json_option
def create(topic: str, segments: int, cluster: Cluster, as_json: bool) -> None:
    """Create TOPIC."""
    layout = cluster.ask_admin(lambda admin: admin.create(topic, segments), changes=True)
    print_layout(layout, as_json=as_json)


@topics.command(epilog=examples("dagwatch topics split orders 0"))
@click.argument("topic")
@click.argument("segment", type=_SEGMENT_ID)
@connects_to(ADMIN)
@json_option
def split(topic: str, segment: int, cluster: Cluster, as_json: bool) -> None:
    """Split the SEGMENT of that id in two."""
    layout = cluster.ask_admin(lambda admin: admin.split(topic, segment), changes=True)
    print_layout(layout, as_json=as_json)


@topics.command(epilog=examples("dagwatch topics merge orders 1 2"))
@click.argument("topic")
@click.argument("a", type=_SEGMENT_ID)
@click.argument("b", type=_SEGMENT_ID)
@connects_to(ADMIN)
@json_option
def merge(topic: str, a: int, b: int, cluster: Cluster, as_json: bool) -> None:
    """Merge the neighbouring segments A and B."""
    layout = cluster.ask_admin(lambda admin: admin.merge(topic, a, b), changes=True)
    print_layout(layout, as_json=as_json)


@topics.command(epilog=examples("dagwatch topics delete orders --admin-url http://broker:8080"))
@click.argument("topic")
@connects_to(ADMIN)
@json_option
def delete(topic: str, cluster: Cluster, as_json: bool) -> None:
    """Delete TOPIC with all its messages, and disconnect its clients."""
    cluster.ask_admin(lambda admin: admin.delete(topic), changes=True)
    print_line(f"deleted {topic}", {"deleted": topic}, as_json=as_json)


@topics.command(
    epilog=examples("dagwatch topics migrate orders --dry-run", "dagwatch topics migrate orders")
)
@click.argument("topic")
@click.option("--dry-run", is_flag=True, help="Say what would happen, and change nothing.")
@connects_to(ADMIN)
@json_option
def migrate(topic: str, dry_run: bool, cluster: Cluster, as_json: bool) -> None:
    """Turn the classic TOPIC into a scalable one, for good.

    Classic clients can no longer use it, and must be closed first. Those of dagwatch can stay.
    """

    async def work(admin: Admin) -> None:
        name = TopicName.parse(topic)
        stats = await find_stats(admin, topic)
        if not stats.classic:
            raise click.ClickException(f"{name} is scalable already")
        count = len(stats.segments)
        idle = [each.name for each in stats.subscriptions.values() if not each.consumers]
        warn(
            f"a migration of {name.classic} cannot be undone; classic clients can no longer use "
            "it, and the broker refuses while one is attached"
        )
        if dry_run:
            print_line(
                f"would migrate to {name}, with {count} active segment{'s' * (count != 1)}",
                {"topic": str(name), "segments": count, "to_register": idle, "dry_run": True},
                as_json=as_json,
            )
        else:
            print_layout(await admin.migrate(topic), as_json=as_json)
        if idle:
            names = enumerate_briefly([repr(each) for each in idle], len(idle))
            warn(
                f"no consumer is attached to {names}; after the migration, register each with "
                "`dagwatch subscriptions create`, or the broker may delete what it has not read"
            )

    cluster.ask_admin(work, changes=not dry_run)


@topics.command(
    "auto-scaling",
    epilog=examples(
        "dagwatch topics auto-scaling orders", "dagwatch topics auto-scaling orders off"
    ),
)
@click.argument("topic")
@click.argument("setting", type=click.Choice(list(_SETTINGS)), required=False)
@connects_to(ADMIN)
@json_option
def auto_scaling(topic: str, setting: str | None, cluster: Cluster, as_json: bool) -> None:
    """Show or set whether the broker splits and merges by load.

    With `default`, TOPIC follows its namespace or the broker again. Its thresholds stay either way.
    """

    async def work(admin: Admin) -> None:
        name = TopicName.parse(topic)

        async def own() -> bool | None:
            return (await admin._scaling_policy(name)).get("enabled")

        await find_topic(admin, topic)  # for its error, which names a classic or a similar topic
        if setting is not None:
            await admin.set_auto_scaling(topic, enabled=_SETTINGS[setting])
            if not await confirm(own, _SETTINGS[setting]):
                raise click.ClickException("the broker accepted the change, but does not show it")
        enabled = await admin.auto_scaling(topic)
        policy = await if_permitted(admin._scaling_policy(name))
        inherited = None if policy is None else policy.get("enabled") is None
        source = "" if inherited is None else _SOURCES[inherited]
        print_line(
            f"automatic scaling of {name}: {'on' if enabled else 'off'}{source}",
            {"topic": str(name), "auto_scaling": enabled, "inherited": inherited},
            as_json=as_json,
        )

    cluster.ask_admin(work, changes=setting is not None)
