"""Runs DLIO 2.0 without TensorFlow and its tracer, which it imports even for PyTorch."""

import runpy
import sys
from typing import TypeVar
from unittest.mock import Mock

T = TypeVar("T")


class Profile:
    """Leaves functions and iterators as they are."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def unchanged(self, it: T) -> T:
        return it

    def nothing(self, *_: object, **__: object) -> None:
        pass

    def __enter__(self) -> "Profile":
        return self

    log = log_init = log_static = iter = unchanged
    update = flush = reset = __exit__ = nothing


sys.modules["dftracer"] = Mock()
sys.modules["dlio_benchmark.profiler.tf_profiler"] = Mock()
sys.modules["dftracer.logger"] = Mock(dft_fn=Profile, DFTRACER_ENABLE=False)

if __name__ == "__main__":
    runpy.run_module("dlio_benchmark.main", run_name="__main__", alter_sys=True)
