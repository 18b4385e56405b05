"""An operator's calls on a subscription's cursors.

They join no group and register nothing. They attach to a segment's cursor for a moment, as a
consumer of their own, and read all else with temporary readers.

    cursor.py    that attachment
    entries.py   the ids and messages of an entry, also if it cannot be read
    peek.py      finds the first unacknowledged messages
    skip.py      acknowledges one message
    seek.py      moves the cursors, for a role that the admin service does not let do so
    backlog.py   reads all of a backlog and acknowledges parts of it, for a replay of dead letters
"""
