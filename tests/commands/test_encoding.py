"""What `consume --json` shows as `decoded` is what `produce --encode` takes, for every schema."""

import json
import struct

import pytest

import broker_sim
import dagwatch
from dagwatch._cli.json_values import to_json
from dagwatch._produce.copies import StoredSchema
from dagwatch._protocol.codes import SchemaType as Type
from dagwatch._schemas.base import SchemaInfo
from dagwatch._schemas.from_json import JsonEncoder
from dagwatch.schemas import Auto, Protobuf
from tests.support import schema_vectors as java
from tests.support.command_line import invoke

STRING, INT32 = SchemaInfo(Type.STRING), SchemaInfo(Type.INT32)
NATIVE = Protobuf(java.Order)._info


def record(kind, *fields, **types):
    fields = [*fields, *({"name": name, "type": each} for name, each in types.items())]
    return SchemaInfo(kind, json.dumps({"type": "record", "name": "R", "fields": fields}).encode())


def logical(base, name, **more):
    return {"type": base, "logicalType": name, **more}


AWKWARD_TYPES = {
    "blob": "bytes",
    "floats": {"type": "array", "items": "double"},
    "price": logical("bytes", "decimal", precision=30, scale=2),
    "at": ["null", logical("long", "timestamp-micros")],
    "day": logical("int", "date"),
    "time": logical("int", "time-millis"),
    "local": logical("long", "local-timestamp-millis"),
    "uuid": logical("string", "uuid"),
    "mixed": {"type": "map", "values": ["null", "long", "double", "string"]},
}
AWKWARD = {
    "blob": "APv/",
    "floats": ["NaN", "Infinity", "-Infinity", -0.0, 0.1, 1e308],
    "price": "12345678901234567890.30",
    "at": "2024-01-02T03:04:05.678901+00:00",
    "day": "1969-12-31",
    "time": "03:04:05.678000",
    "local": "2024-01-02T03:04:05",
    "uuid": "00000000-0000-0001-0000-000000000002",
    "mixed": {"a": None, "b": 2**63 - 1, "c": 1.5, "d": "é\u00a0"},
}


def union(*branches):
    return SchemaInfo(Type.AVRO, json.dumps(branches).encode())


ID, NOTE = {"name": "id", "type": "int"}, {"name": "note", "type": ["null", "string"]}
CREATED = {"type": "record", "name": "Created", "fields": [ID]}
DELETED = CREATED | {"name": "Deleted"}
NOTED = {"type": "record", "name": "Noted", "fields": [ID, NOTE]}
INTS, DAY = {"type": "map", "values": "int"}, AWKWARD_TYPES["day"]


def decoded(schema, key, payload):
    value = java.decode(Auto(), schema, payload, key)
    return json.loads(json.dumps(to_json(value), allow_nan=False))


def encode(schema, value):
    return JsonEncoder(schema).encode(json.dumps(value).encode())


@pytest.mark.parametrize("kind", java.JAVA_KINDS)
def test_what_java_has_written_is_encoded_again_from_its_json(kind):
    schema, payload = java.java_info(kind), java.java_sample(kind)
    shown = decoded(schema, None, payload)
    key, again = encode(schema, shown)
    assert decoded(schema, key, again) == shown
    assert again == payload or schema.type == Type.JSON  # Java leaves nulls out


@pytest.mark.parametrize(
    ("kind", "value", "payload"),
    [
        (Type.DOUBLE, "-Infinity", struct.pack(">d", -float("inf"))),
        (Type.FLOAT, "NaN", bytes.fromhex("7fc00000")),
        (Type.STRING, "NaN", b"NaN"),
        (Type.STRING, None, None),
        (Type.DATE, "1969-12-31T23:59:59.999000+00:00", b"\xff" * 8),
        (Type.TIME, "1970-01-01T00:00:01+00:00", (1000).to_bytes(8)),
        (Type.TIMESTAMP, "1970-01-01T00:00:01+00:00", (1000).to_bytes(8)),
        (Type.INSTANT, "1969-12-31T23:59:59.000001+00:00", struct.pack(">qi", -1, 1000)),
        (Type.LOCAL_DATE, "1970-01-03", (2).to_bytes(8)),
        (Type.LOCAL_TIME, "00:00:01.000001", (1_000_001_000).to_bytes(8)),
        (Type.LOCAL_DATE_TIME, "1970-01-03T00:00:01", struct.pack(">qq", 2, 10**9)),
    ],
)
def test_a_scalar_that_json_cannot_hold_is_text(kind, value, payload):
    assert encode(SchemaInfo(kind), value) == (None, payload)
    assert decoded(SchemaInfo(kind), None, payload) == value


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (record(Type.AVRO, **AWKWARD_TYPES), AWKWARD),
        (record(Type.JSON, **AWKWARD_TYPES), AWKWARD),
        (
            record(Type.JSON, at={"type": "record", "name": "java.util.Date", "fields": []}),
            {"at": 5},
        ),
        (SchemaInfo(Type.AVRO, b'{"type": "array", "items": "bytes"}'), ["/w=="]),
        (java.pair_info(SchemaInfo(Type.NONE), INT32), {"key": "/w==", "value": None}),
        (java.pair_info(INT32, STRING, "SEPARATED"), {"key": -1, "value": "é"}),
        (java.pair_info(INT32, STRING, "SEPARATED"), {"key": -1, "value": None}),
    ],
)
def test_a_value_comes_back_as_it_was_given(schema, value):
    assert json.dumps(decoded(schema, *encode(schema, value)), sort_keys=True) == json.dumps(
        value, sort_keys=True
    )


@pytest.mark.parametrize(
    ("branches", "value", "index"),
    [
        ([NOTED, CREATED], {"id": 1}, 1),
        ([CREATED, NOTED], {"id": 1, "note": None}, 1),
        ([CREATED, DELETED], {"Deleted": {"id": 1}}, 1),
        (["string", "bytes"], {"bytes": "APv/"}, 1),
        (["bytes", "string"], "APv/", 1),
        (["string", {"type": "enum", "name": "E", "symbols": ["A"]}], "A", 1),
        (["bytes", DAY], "2024-01-02", 1),
        (["bytes", "double"], "NaN", 1),
        ([AWKWARD_TYPES["price"], "float", "double"], 1.5, 2),
        (["double", "long", "int"], 2**31, 1),
        (["float", "double"], 2**24 + 1, 1),
    ],
)
def test_a_value_takes_the_branch_that_it_means_wherever_that_stands(branches, value, index):
    assert encode(union(*branches), value)[1][0] == 2 * index  # as Avro writes an int


def test_the_default_of_a_union_is_of_its_first_branch():
    event = {"name": "event", "type": [CREATED, DELETED], "default": {"id": 1}}
    assert encode(record(Type.AVRO, event), {}) == (None, b"\x00\x02")


@pytest.mark.parametrize("native", [True, False])
def test_a_protobuf_message_keeps_its_maps_its_enums_and_its_oneof(native):
    schema, order = Protobuf(java.Order, native)._info, java.full_order()
    order.voucher = 7
    _, payload = encode(schema, decoded(schema, None, order.SerializeToString()))
    assert java.Order.FromString(payload) == order


def test_a_decimal_may_be_a_number_and_a_field_with_a_default_may_be_left_out():
    blob = {"name": "blob", "type": "bytes", "default": "\xff"}
    schema = record(Type.AVRO, blob, price=AWKWARD_TYPES["price"], at=AWKWARD_TYPES["at"])
    encoded = JsonEncoder(schema).encode(b'{"price": 12345678901234567890.30}')
    assert decoded(schema, *encoded) == {"blob": "/w==", "price": AWKWARD["price"], "at": None}


@pytest.mark.parametrize(
    ("schema", "line", "words"),
    [
        (STRING, "paid", "it is not valid JSON, at column 1"),
        (STRING, "1", "it must be a string, not an integer"),
        (STRING, '"\\ud800"', "not valid Unicode"),
        (STRING, "[" * 100_000, "nested more than"),
        (SchemaInfo(Type.INT8), "128", "signed integer of 8 bits"),
        (INT32, "true", "must be an integer, not true or false"),
        (INT32, "1.5", "must be an integer, not a decimal number"),
        (SchemaInfo(Type.FLOAT), "1e39", "out of range"),
        (SchemaInfo(Type.DOUBLE), "1e309", "out of range"),
        (SchemaInfo(Type.INSTANT), '"2024-01-02T03:04:05"', "needs a time zone"),
        (record(Type.AVRO, a="bytes"), '{"a": "?"}', "the field 'a' is not base64"),
        (SchemaInfo(Type.NONE), '"order-17"', "it is not base64"),
        (SchemaInfo(Type.TIMESTAMP), "1700000000000", "must be a string in ISO 8601, not an int"),
        (union(CREATED, DELETED), '{"id": 1}', 'could be "Created" or "Deleted" of its union'),
        (union(INTS, CREATED), '{"id": 1}', 'could be "Created" or "map" of its union'),
        (union(AWKWARD_TYPES["local"], DAY), '"2024-01-02"', 'as in {"long": ...}'),
        (union(CREATED, NOTED), '{"id": 1, "note": 2}', "the field 'note' must be a string"),
        (union(CREATED, DELETED), '{"Deleted": {}}', "the field 'id' is missing"),
        (union("null", "int", "string"), "true", "one of the types of its union, not true"),
        (union("string", "int"), str(2**31), "does not fit a signed integer of 32 bits"),
        (record(Type.AVRO, a="int"), "{}", "the field 'a' is missing"),
        (record(Type.JSON, a="int"), '{"a": 1, "b": 2}', "has the key 'b'"),
        (record(Type.AVRO, a=AWKWARD_TYPES["price"]), '{"a": 0.001}', "2 digits after the point"),
        (NATIVE, '{"total": -1}', "the field 'total' is out of range"),
        (NATIVE, '{"ratio": 1e39}', "the field 'ratio' is out of range"),
        (NATIVE, '{"lines": [{"sku": 1}]}', "the field 'lines.sku' must be a string"),
        (NATIVE, '{"status": "LOST"}', "no symbol of the enum 'Status'"),
        (NATIVE, '{"by_position": {"x": {}}}', "has a key of the wrong type"),
        (NATIVE, '{"card": "a", "voucher": 1}', "is in one oneof with 'card'"),
        (NATIVE, '{"nope": 1}', "has the key 'nope'"),
        (Protobuf(java.Legacy)._info, "{}", "is missing, and is required"),
        (java.pair_info(STRING, INT32), "[1, 2]", "must be a pair"),
        (java.pair_info(STRING, INT32), '{"key": "a", "value": "b"}', "the field 'value' must be"),
    ],
    ids=lambda each: each[:20] if isinstance(each, str) else "",
)
def test_a_line_that_does_not_fit_is_refused_with_the_cause(schema, line, words):
    with pytest.raises(ValueError, match=words):
        JsonEncoder(schema).encode(line.encode())


@pytest.mark.parametrize("kind", [Type.AVRO, Type.PROTOBUF_NATIVE, Type.KEY_VALUE, Type.EXTERNAL])
def test_a_schema_that_is_of_no_use_is_refused_before_any_line(kind):
    with pytest.raises(
        ValueError, match=r"^it (is not valid JSON|cannot be loaded|is of the type EXT)"
    ):
        JsonEncoder(SchemaInfo(kind, b"?"))


@pytest.fixture
async def sim():
    async with broker_sim.open_simulator() as sim:
        yield sim


async def typed_topic(sim, schema, *payloads):
    async with (
        dagwatch.open_client(sim.url) as client,
        client.open_producer("t", create=True, schema=StoredSchema(schema)) as producer,
    ):
        for payload in payloads:
            await producer.send(payload)


async def test_encoded_lines_are_sent_under_the_topics_schema_and_shown_decoded(sim):
    await typed_topic(sim, record(Type.AVRO, **AWKWARD_TYPES), b"damaged")
    sim.set_policies("public/default", is_schema_validation_enforced=True)
    lines = "\n".join(map(json.dumps, [AWKWARD, AWKWARD | {"at": "2024-01-02T03:04"}]))
    url = {"DAGWATCH_URL": sim.pulsar_url}
    done = await invoke("produce t --encode --key-field mixed.b", 1, stdin=lines, **url)
    assert done.stdout == "1 sent, 1 failed; lines not sent: 2\n"
    assert done.stderr == "line 2: the field 'at' needs a time zone, such as Z or +01:00\n"

    done = await invoke("consume t --stop-at-end --json", **url)
    damaged, good = map(json.loads, done.stdout.splitlines())
    assert (good["decoded"], good["schema_version"], good["key"]) == (AWKWARD, 0, str(2**63 - 1))
    assert ("decoded" in damaged, damaged["value"], done.stderr) == (False, "damaged", "")
    assert damaged["decode_error"].startswith("the message ")


async def test_encoding_is_refused_where_it_cannot_mean_anything(sim):
    await typed_topic(sim, java.pair_info(STRING, INT32, "SEPARATED"))
    sim.create("plain")
    for arguments, status, words in [
        ("plain", 1, "has no schema to encode by; leave out --encode"),
        ("t --key k", 2, "takes each message's key from its pair"),
        ("new --create", 2, "a new topic has no schema"),
    ]:
        done = await invoke(
            f"produce {arguments} --encode --url {sim.pulsar_url}", status, stdin="1"
        )
        assert words in done.stderr
    assert sim.messages("t") == sim.messages("plain") == []
