"""Pure functions from settings, a node and its ranks to a plan."""
