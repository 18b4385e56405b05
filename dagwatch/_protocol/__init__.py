"""Pulsar's wire formats, from bytes to values and back. It does no I/O.

The simulator shares this package with the client. The formats nest, and each has its file:

    frame      a command, and perhaps an entry      frames.py, pulsar_codec.py, msgpack_codec.py
      command  a protobuf message                   pulsar.proto, schema.py, codes.py
      entry    what the broker stores as one unit   entries.py, compression.py
        batch  the messages in an entry             batches.py

frame_runs.py and entry_runs.py read many small frames and entries at once, and varints.py helps
those who join serialised fields.

layouts.py reads the layout in a command, and refusals.py the error in one. encryption/ encrypts an
entry's payload. default_names.py names a producer or consumer.
"""
