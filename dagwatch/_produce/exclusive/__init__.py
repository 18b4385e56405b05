"""A producer that keeps all others off its topic.

A broker knows exclusivity only for one segment. It remembers who holds it, and its *topic epoch*:
the number that the last exclusive producer named, below which it admits no exclusive producer. A
segment's children inherit neither. So a dagwatch producer holds a topic by these rules:

1. It chooses one epoch for its whole life, above all that the topic shows, and names it on every
   segment.
2. It writes nothing until it has all the active segments. It takes them in ring order, and gives
   all back at a refusal, so that two rivals cannot each keep a part.
3. Once it has them, the loss of any one to another producer is final.
4. It takes new segments only after the sealed ones have shown that no successor came.

    producer.py   the `Producer` that has all this
    opening.py    rules 1 and 2: what "exclusive", "wait" and "fence" do about a rival
    claim.py      what its segments share, and rule 4
    segment.py    one segment's producer: rule 3, and whom it may evict, and how
    survey.py     asks a segment for its holder and its epoch
    names.py      tells producers apart by the name in a refusal
    namesake.py   does so where a successor has the same name

The mode WaitForExclusive is not used. A broker lets a queued producer lower the epoch, leaves it
without an answer at a seal, and hands it a segment whose holder is only reconnecting.
"""
