"""The names of exclusive producers. A name is all that a refusal says about a segment's holder."""

import re
import secrets
from dataclasses import replace

from ..options import ProducerOptions

_DAGWATCH_HOLDER = re.compile(r".*-(exclusive-[0-9a-f]{12}|ids)-seg-\d+", re.DOTALL)


def with_unique_name(options: ProducerOptions) -> ProducerOptions:
    """Set this producer's name apart from that of a successor, which is often given the same.

    With `sequence_ids` it must stay as it is, since the broker's marks go by it.
    """
    if options.sequence_ids:
        return options
    return replace(options, name=f"{options.name}-exclusive-{secrets.token_hex(6)}")


def is_dagwatch_holder(name: str | None) -> bool:
    """Whether that producer keeps this package's rules, as one of the Java client does not."""
    return name is not None and _DAGWATCH_HOLDER.fullmatch(name) is not None
