"""All that changes a process or a node."""
