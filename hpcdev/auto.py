"""`import hpcdev.auto` binds this rank, with the settings that the environment gives."""

import sys

from hpcdev.binding import Binding, bind

__all__ = ["binding"]


def _in_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    if multiprocessing is None:
        return False
    # A spawned worker and a fork server import the main script before they know their parent.
    spawned = any(word.startswith("from multiprocessing.") for word in sys.orig_argv)
    return spawned or multiprocessing.parent_process() is not None


binding: Binding | None = None if _in_multiprocessing_child() else bind()
