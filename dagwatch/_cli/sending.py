"""The options that the commands which send messages share."""

from typing import get_args

import click

from .._produce.options import ClassicHashing, CompressionName

create_option = click.option("--create", is_flag=True, help="Create the topic if there is none.")
compression_option = click.option(
    "--compression", type=click.Choice(get_args(CompressionName)), help="Default: none."
)
classic_hashing_option = click.option(
    "--classic-hashing",
    type=click.Choice(get_args(ClassicHashing)),
    default="murmur3",
    help="How a key picks its partition on a classic topic. Default: murmur3.",
)
