"""The DAG watch, the namespace watch, and sessions on a topic's segments."""
