"""Settings: one table, and the places that values come from."""
