"""The stored format of an export: its pinned vector, what editors do to it, and bad input."""

import gzip
import json
import shutil

import pytest

from dagwatch._cli.exports import format as export_format
from dagwatch._cli.exports import reader as export_reader
from dagwatch._cli.exports.partial_file import PartialFile
from dagwatch._cli.exports.reader import BadExportError, ExportReader
from dagwatch._produce.copies import Copy
from dagwatch._protocol.codes import SchemaType
from dagwatch._schemas.base import SchemaInfo
from dagwatch._schemas.pairs import is_separated, pair_schemas
from dagwatch.testing import make_message
from tests.support.exports import AWKWARD, VECTOR, by_key, records

TEXT = VECTOR.read_text()
HEADER, MESSAGE = '{"kind":"dagwatch-export","version":1}', '{"value":"a"}'


def end(count):
    return f'{{"kind":"end","messages":{count}}}'


def read(data, *, piece=None, warnings=None, from_line=1, allow_incomplete=False):
    data = "\n".join(data).encode() if isinstance(data, list) else data
    warn = ([] if warnings is None else warnings).append
    reader = ExportReader("f", from_line=from_line, allow_incomplete=allow_incomplete, warn=warn)
    size = piece or len(data) or 1
    pieces = [data[at : at + size] for at in range(0, len(data), size)]
    return [item for each in [*pieces, b""] for _, item in reader.feed(each)]


def refusal(data, **options):
    with pytest.raises(BadExportError) as raised:
        read(data, **options)
    return raised.value.message


def test_the_vector_of_version_1_reads_as_it_was_written():
    avro, pair, *copies = read(VECTOR.read_bytes(), warnings=(warnings := []))
    assert (avro.type, avro.properties) == (SchemaType.AVRO, (("owner", "billing"),))
    assert is_separated(pair)
    assert [part.definition for part in pair_schemas(pair)] == [b"", avro.definition]
    typed = [Copy(b"\x08paid", "typed", schema=avro), Copy(b"\x08paid", b"pair", schema=pair)]
    assert by_key(copies) == by_key(typed + AWKWARD)
    assert warnings == [
        "line 27: not exported: entry 1:2 of segment 0 cannot be read: its checksum does not match"
    ]


def test_an_export_of_version_1_can_be_resumed(tmp_path):
    shutil.copy(VECTOR, tmp_path / "t.partial")
    with (partial := PartialFile(tmp_path / "t")).opened(resume=True):
        contents = partial.read()
    assert (contents.messages, contents.schema_versions) == (2, {0, 1})
    assert repr(contents.checkpoint) == "<Checkpoint of topic://public/default/t, 1 segments>"


def reformatted():
    lines = (json.dumps(each, ensure_ascii=False, sort_keys=False) for each in records(TEXT))
    return "".join(f"  {line}\t\n" for line in lines)


@pytest.mark.parametrize("piece", [None, 7])
@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(TEXT.encode("utf-8-sig"), id="BOM"),
        pytest.param(TEXT.replace("\n", "\r\n").encode(), id="CRLF"),
        pytest.param(TEXT.replace("\n", "\r").encode(), id="CR"),
        pytest.param(b"\n \n" + TEXT.replace("\n", "\n\n").encode(), id="blank lines"),
        pytest.param(TEXT.rstrip().encode(), id="no last line ending"),
        pytest.param(TEXT.replace("\n", "\r\n").encode("utf-16"), id="UTF-16"),
        pytest.param(TEXT.encode("utf-16-be"), id="UTF-16 without a BOM"),
        pytest.param(reformatted().encode(), id="spaces and no escapes"),
    ],
)
def test_an_export_that_was_saved_again_reads_alike(saved, piece):
    assert read(saved, piece=piece) == read(TEXT.encode())


def test_a_tool_that_sorts_fields_and_has_only_doubles_changes_no_message():
    parsed = (json.loads(line, parse_int=lambda n: int(float(n))) for line in TEXT.splitlines())
    saved = [json.dumps(each, sort_keys=True, ensure_ascii=False) for each in parsed]
    assert read(saved)[4:] == read(TEXT.encode())[4:]  # after the schemas and their messages


def test_an_export_that_is_cut_anywhere_is_truncated():
    data = "\n".join([HEADER, '{"key":"é","value":"a"}', MESSAGE, end(2)]).encode()
    for size in range(len(HEADER), len(data)):
        assert refusal(data[:size]).startswith("f is truncated: "), size
        whole_lines = data[:size].count(b"}") - 1
        assert len(read(data[:size], allow_incomplete=True)) == whole_lines


def test_lines_that_are_lost_or_added_are_noticed():
    short = [HEADER, MESSAGE, end(2)]
    assert "has lost lines: line 3 counts 2 messages, and 1 come before it" in refusal(short)
    assert len(read(short, allow_incomplete=True, warnings=(warnings := []))) == 1
    assert len(read([HEADER, MESSAGE, MESSAGE, end(1)], warnings=warnings)) == 2
    assert [each.split(":")[0] for each in warnings] == ["f has lost lines", "f has gained lines"]


def test_exports_in_a_row_each_have_their_own_schemas_and_end():
    schema = '{"kind":"schema","version":0,"type":"STRING"}'
    typed = '{"value":"a","schema_version":0}'
    assert len(read([HEADER, schema, typed, end(1)] * 2)) == 4
    assert "line 6 of f: it names schema" in refusal([HEADER, schema, typed, end(1), HEADER, typed])
    assert "another export begins at line 3" in refusal([HEADER, MESSAGE, HEADER, end(0)])
    assert "line 3 of f: it comes after the export's end" in refusal([HEADER, end(0), MESSAGE])


def test_from_line_passes_over_messages_and_bad_lines_but_not_schemas():
    schema = '{"kind":"schema","version":0,"type":"99"}'
    lines = [HEADER, schema, MESSAGE, "oops", '{"value":"b","schema_version":0}', end(3)]
    assert read(lines, from_line=5) == [SchemaInfo(99), Copy(b"b", schema=SchemaInfo(99))]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("oops", "it is not JSON (Expecting value: column 1)"),
        (MESSAGE + MESSAGE, "something follows its JSON value, at column 14"),
        ("[]", "it is not a JSON object"),
        pytest.param("[" * 100_000, "it is nested too deeply", id="deep"),
        ('{"key":"a"}', 'it has no field "value"'),
        ('{"value":{"a":1}}', 'its field "value" must be text'),
        ('{"value":"a","key":7}', 'its field "key" must be text'),
        ('{"value":"a","propertys":{}}', "a message has no field 'propertys'"),
        ('{"value":"a","value_base64":"YQ=="}', 'it has both "value" and "value_base64"'),
        ('{"value_base64":"Y Q=="}', 'its field "value_base64" is not base64'),
        ('{"value":"\\ud800"}', 'its field "value" has half of a surrogate pair'),
        ('{"value":"a","key":"\\ud800"}', 'its field "key" has half'),
        ('{"value":"a","properties":{"\\ud800":""}}', 'its field "properties" has half'),
        ('{"value":"a","properties":{"n":1}}', 'each value in its field "properties" must be text'),
        ('{"value":"a","event_time_ms":1.7e18}', 'its field "event_time_ms" must be a whole'),
        ('{"value":"a","event_time_ms":true}', 'its field "event_time_ms" must be a whole'),
        ('{"value":"a","event_time_ms":-1}', 'its field "event_time_ms" must be from 0 to'),
        ('{"value":"a","event_time_ms":"-1"}', 'its field "event_time_ms" must be from 0 to'),
        ('{"value":"a","event_time_ms":"1_0"}', 'its field "event_time_ms" must be a whole'),
        ('{"value":"a","replicate_to":"west"}', 'its field "replicate_to" must be an array'),
        ('{"value":"a","replicate_to":[1]}', 'each value in its field "replicate_to" must be text'),
        ('{"kind":"schema","version":0,"type":"AVRO","schema":""}', "a schema has no field"),
        ('{"value":"a","schema_version":3}', "it names schema version 3, which no line before"),
        ('{"kind":"schema","version":0,"type":"XML"}', "there is no type of schema called 'XML'"),
        ('{"kind":"\\u001b"}', "an export has no lines of the kind '\\x1b'"),
    ],
)
def test_a_bad_line_is_named_by_its_number(line, words):
    assert refusal([HEADER, "", line, MESSAGE, end(2)]).startswith(f"line 3 of f: {words}")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "f is not an export: it is empty"),
        (b"paid\n", "use `dagwatch produce`"),
        (b'{"customer": 7}\n', "use `dagwatch produce`"),
        (bytes(range(256)), "line 1 is not an export's header"),
        (gzip.compress(TEXT.encode(), mtime=0), "it is compressed"),
        (json.dumps(records(TEXT), indent=2).encode(), "not one object a line"),
        (json.dumps(records(TEXT)).encode(), "not one object a line"),
        (TEXT.split("\n", 1)[1].encode(), "has lost the first, which is its header"),
        (TEXT.split("\n", 3)[3].encode(), "has lost the first, which is its header"),
        (b'{"kind":"dagwatch-export","version":2}', "newer version 2, and this dagwatch reads up"),
        (b'{"kind":"dagwatch-export"}', 'line 1 of f: it has no field "version"'),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_is_no_export_is_refused_by_name(data, words):
    assert words in refusal(data, from_line=5, allow_incomplete=True)


@pytest.mark.parametrize(
    ("start", "words"), [("", "does not begin with"), (HEADER + "\n", "line 2 of f: it is longer")]
)
def test_an_endless_line_is_refused_at_the_limit(start, words, monkeypatch):
    monkeypatch.setattr(export_reader, "MAX_LINE_BYTES", 2**21)
    reader = ExportReader("f", from_line=1, allow_incomplete=True, warn=print)
    with pytest.raises(BadExportError, match=words):
        list(reader.feed(start.encode() + b"x" * (2**21 + 1)))


def test_text_that_its_escapes_would_make_too_long_is_written_as_base64(monkeypatch):
    monkeypatch.setattr(export_format, "_SHORT_TEXT_BYTES", 10)
    monkeypatch.setattr(export_format, "_LONGEST_TEXT_BYTES", 100)
    lines = [export_format.message_line(make_message(each * 50)) for each in (b"a", b"\0")]
    assert ["value_base64" in line for line in lines] == [False, True]
    assert read([HEADER, *lines, end(2)]) == [Copy(b"a" * 50), Copy(b"\0" * 50)]
