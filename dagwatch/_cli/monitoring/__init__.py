"""`dagwatch lag` and `watch`, which show the same rates and backlogs: as a report, and live."""
