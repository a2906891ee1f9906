"""Who am I: launchers, MPI, and agreement among the ranks of a node."""
