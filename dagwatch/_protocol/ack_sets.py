"""Another import path for these names of batches.py."""

from .batches import all_bits as all_bits
from .batches import from_words as from_words
from .batches import to_words as to_words
