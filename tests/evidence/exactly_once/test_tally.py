from tests.evidence.exactly_once.tally import KEYS, Tally, key_of, tally


def test_the_tally_finds_each_kind_of_harm():
    def line(message_id, number):
        return {"id": message_id, "key": key_of(number), "value": str(number)}

    output = [line(f"id-{number}", number) for number in (KEYS, *range(1, KEYS - 2), 0)]
    output += [line("another", 1), line("id-2", 2)]
    assert tally(KEYS + 1, output, [line("aborted", 3), output[0]]) == Tally(
        lost=2, repeated=1, out_of_order=1, uncommitted=1
    )
