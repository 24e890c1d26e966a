"""The ledger as people and programs see it: the log, metrics, status and the page."""
