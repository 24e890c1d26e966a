"""What happened, and what it cost.

A `record` is all that is known of a finished turn, and prices it. `totals` adds records up, by
session and overall.
"""
