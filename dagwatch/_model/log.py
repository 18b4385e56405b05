"""The one logger of dagwatch."""

import logging

log = logging.getLogger("dagwatch")
