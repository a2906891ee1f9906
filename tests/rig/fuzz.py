"""Property tests are short and seeded. FUZZ_EXAMPLES sets their length, and unseeds Hypothesis."""

import os

from hypothesis import HealthCheck, settings


def examples(usual):
    return int(os.environ.get("FUZZ_EXAMPLES", usual))


def seeded(usual):
    return settings(
        max_examples=examples(usual),
        derandomize="FUZZ_EXAMPLES" not in os.environ,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
