"""Another import path for these names of routing.py."""

from .routing import CLASSIC_HASHES as CLASSIC_HASHES
from .routing import ClassicHashing as ClassicHashing
