"""What a worker runs: functions of a `Job` and a `Meter`, in one module for each client.

A producer sends `warm_up_count` messages and then, measured, `count`. A consumer warms up under one
subscription and is measured under another.
"""
