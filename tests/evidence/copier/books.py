"""What each transaction sent and was said to have become, against what the output topic holds."""

from collections import Counter, defaultdict
from dataclasses import dataclass

OUTPUT = "out"


@dataclass
class Attempt:
    """One transaction. Each of its outputs has its number, after that of the input."""

    number: int
    inputs: list[int]
    outcome: str = "unknown"  # as the application was told, which a dead one never is

    def output_for(self, message):
        return b"%s/%d" % (message.value, self.number)


class Books:
    def __init__(self, run):
        self.attempts = []
        self.plain = set()  # the confirmed sends in no transaction, of the same producers
        self._sim, self._plan, self._feed = run.sim, run.plan, run.feed

    @property
    def repeats(self):
        copies = [number for number, _ in self._outputs()]
        return len(copies) - len(set(copies))

    def begin(self, messages):
        inputs = [int(message.value) for message in messages]
        assert min(inputs) >= 0, "delivery: a message of an aborted transaction has come"
        self.attempts.append(attempt := Attempt(len(self.attempts), inputs))
        return attempt

    def missing(self):
        copied = {number for number, _ in self._outputs()}
        return [number for number in range(len(self._feed.inputs)) if number not in copied]

    def check(self):
        outputs = self._outputs()
        # An open transaction hides all that is behind it.
        self._check_outcomes(outputs, is_all_visible=not self._sim.open_transactions)
        assert not (lost := self.missing()), f"delivery: the output lacks {lost}"
        if self._sim.open_transactions:
            # A reload of a new segment shows an open transaction's entries, until that is aborted.
            outputs = [each for each in outputs if self.attempts[each[1]].outcome != "unknown"]
        if self._plan.is_exact:
            copies = Counter(number for number, _ in outputs)
            twice = [each for each in outputs if copies[each[0]] > 1]
            assert not twice, f"repeat: the output has these inputs and transactions: {twice}"
        if self._plan.is_ordered:
            self._check_order(outputs)

    def _outputs(self):
        values = (each.value for each in self._sim.messages(OUTPUT) if each.key != "plain")
        return [tuple(map(int, value.split(b"/"))) for value in values]

    def _check_outcomes(self, outputs, *, is_all_visible):
        by_attempt = defaultdict(list)
        for number, attempt in outputs:
            by_attempt[attempt].append(number)
        for attempt in self.attempts:
            stored, whole = sorted(by_attempt[attempt.number]), sorted(attempt.inputs)
            allowed = {"committed": [whole], "aborted": [[]], "unknown": [whole, []]}
            if is_all_visible or attempt.outcome == "aborted":
                assert stored in allowed[attempt.outcome], (
                    f"outcome: transaction {attempt.number} of {whole} is {attempt.outcome}, "
                    f"and the output has {stored} of it"
                )
        if is_all_visible:
            lost = self.plain - {each.value for each in self._sim.messages(OUTPUT)}
            assert not lost, f"outcome: {sorted(lost)} was confirmed, and is not stored"

    def _check_order(self, outputs):
        last = {}
        for number, _ in outputs:
            key = self._feed.inputs[number].key
            assert number > last.get(key, -1), f"order: {number} of {key} is after {last[key]}"
            last[key] = number
