"""Another import path for these names of layout.py."""

from .layout import ancestors as ancestors
from .layout import descendants as descendants
from .layout import readable as readable
