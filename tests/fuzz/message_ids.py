"""The parsers of message ids, as `targets.py` needs them."""

import json
from pathlib import Path

from dagwatch import MessageId
from dagwatch._model.message_id import names_a_message
from tests.fuzz import mutations

_VECTORS = Path(__file__).parent.parent / "vectors/java-message-ids.json"


def _check(parse, data):
    try:
        message_id = parse(data)
    except ValueError as error:
        if len(str(error)) > 1000:
            raise AssertionError("the error grows with its input") from None
        return False
    exported = message_id.to_java()
    assert MessageId.from_java(exported) == message_id
    assert not names_a_message(message_id) or MessageId.parse(str(message_id)) == message_id
    assert MessageId.from_java(exported).to_java() == exported
    return True


def check_message_ids(data):
    as_text = _check(MessageId.parse, data.decode(errors="replace"))
    return _check(MessageId.from_java, data) or as_text


def seeds():
    java = [bytes.fromhex(each["id_hex"]) for each in json.loads(_VECTORS.read_bytes())]
    return [*java, bytes.fromhex("0811 1009 1804 2002 3007"), b"3:209:17:0"]


def mutate(data, rng):
    return mutations.of_prefixed(data, rng, 8)
