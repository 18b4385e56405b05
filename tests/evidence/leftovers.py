"""What a closed object must not leave behind, in its client or on the brokers."""

import trio

# For the last replies, and for the hand-overs that a close sets off.
_SETTLING_SECONDS = 1
# After which a producer's silent connection is dropped, even though its broker answers on another.
_LONGEST_SILENCE_SECONDS = 50


async def assert_nothing_is_left(client, name):
    """The client is still open, since closing it would end every task by force."""
    await trio.sleep(_SETTLING_SECONDS)
    pool = client._pool
    tasks = [task.name for task in pool._nursery.child_tasks]
    strays = sorted(task for task in tasks if not task.endswith(("Link.run", "Timers.run")))
    links = [pool.service, *pool._broker_links.values()]
    sessions = [each.about for link in links for each in link._users]
    sessions.remove(client._session.about)
    assert not strays + sessions, f"leftovers: {name} still has {strays + sessions}"

    def listens():
        return any(link.connection and link.connection._listeners for link in links)

    if listens():  # for the answer to a close, which a silent connection never brings
        await trio.sleep(_LONGEST_SILENCE_SECONDS)
    assert not listens(), f"leftovers: {name} still listens"


def assert_brokers_are_unused(sim):
    still_open = [each for each in sim._connections() if not each.is_silent]
    assert not still_open, f"leftovers: {len(still_open)} connections are still open"


def count_tasks():
    def below(task):
        return 1 + sum(below(child) for each in task.child_nurseries for child in each.child_tasks)

    return below(trio.lowlevel.current_root_task())
