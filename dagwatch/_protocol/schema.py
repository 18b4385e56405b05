"""The messages of pulsar.proto. Their types are in the generated schema.pyi."""

from .descriptor import load_message_classes

globals().update(load_message_classes())
