"""Test the GPU whose context is current: a validated matrix product, and a copy from the host."""

import ctypes
import os
import random
from array import array
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from hpcdev.node import cuda

_TILE = 16  # as in matmul.ptx
_SMALL = ((1, 1, 1), (32, 32, 32), (37, 53, 29))  # m, n, k
_LARGE = (1500, 1500, 500)  # some 9,000 blocks, so every SM has a part
_PERIODS = (7, 11)  # the large A repeats its rows, and B its columns, to keep the reference cheap
_COPY_BYTES = 32 * 2**20


class Result(NamedTuple):
    wrong: str | None = None  # what was wrong with the answer
    gflops: float | None = None
    host_to_device_gbs: float | None = None


def run() -> Result:
    try:
        with ExitStack() as stack:
            return _run(stack)
    except cuda.CudaError as error:
        return Result(f"the test did not finish: {error}")


def free_later(stack: ExitStack, function: str, handle: Any) -> Any:
    def free() -> None:
        with suppress(cuda.CudaError):  # after a fault every call fails; the first one counts
            cuda.call(function, handle)

    stack.callback(free)
    return handle


def upload(stack: ExitStack, data: bytes) -> Any:
    pointer = free_later(stack, "cuMemFree", cuda.call("cuMemAlloc", len(data)))
    cuda.call("cuMemcpyHtoD", pointer, data, len(data))
    return pointer


def download(pointer: Any, size: int) -> bytearray:
    data = bytearray(size)
    cuda.call("cuMemcpyDtoH", data, pointer, size)
    return data


def _run(stack: ExitStack) -> Result:
    with open(os.path.join(os.path.dirname(__file__), "matmul.ptx"), "rb") as file:
        module = free_later(
            stack, "cuModuleUnload", cuda.call("cuModuleLoadData", file.read() + b"\0")
        )
    kernel = cuda.call("cuModuleGetFunction", module, b"matmul")
    for m, n, k in _SMALL:
        product = _Product(stack, kernel, m, n, k, periods=(m, n))
        product.launch()
        if wrong := product.compare():
            return Result(wrong)
    m, n, k = _LARGE
    product = _Product(stack, kernel, m, n, k, _PERIODS)
    seconds = _best_time(stack, product.launch, repeats=20)
    if wrong := product.compare():
        return Result(wrong)

    pinned = free_later(stack, "cuMemFreeHost", cuda.call("cuMemAllocHost", _COPY_BYTES))
    target = free_later(stack, "cuMemFree", cuda.call("cuMemAlloc", _COPY_BYTES))
    copy_seconds = _best_time(
        stack, lambda: cuda.call("cuMemcpyHtoD", target, pinned, _COPY_BYTES), repeats=1
    )
    return Result(
        None, round(2 * m * n * k / seconds / 1e9, 1), round(_COPY_BYTES / copy_seconds / 1e9, 2)
    )


def _best_time(stack: ExitStack, work: Callable[[], object], repeats: int) -> float:
    """Seconds for one go, on the GPU's own clock: the best of five, as it may start out idle."""
    start, end = (free_later(stack, "cuEventDestroy", cuda.call("cuEventCreate", 0)) for _ in "se")
    times = []
    for _ in range(5):
        cuda.call("cuEventRecord", start, 0)
        for _ in range(repeats):
            work()
        cuda.call("cuEventRecord", end, 0)
        cuda.call("cuEventSynchronize", end)
        times.append(float(cuda.call("cuEventElapsedTime", start, end)))
    return max(min(times), 1e-4) / 1000 / repeats


class _Product:
    """Small whole numbers make every sum exact in single precision, so there is no tolerance."""

    def __init__(
        self, stack: ExitStack, kernel: Any, m: int, n: int, k: int, periods: tuple[int, int]
    ) -> None:
        numbers = random.Random(m)
        rows, columns = ([numbers.choices(range(-9, 10), k=k) for _ in range(p)] for p in periods)

        def repeated(values: list[int]) -> bytes:
            return (array("f", values) * -(-n // len(values)))[:n].tobytes()

        a = [array("f", row).tobytes() for row in rows]
        b = [repeated([column[i] for column in columns]) for i in range(k)]
        self._expected = [
            repeated([sum(map(int.__mul__, row, col)) for col in columns]) for row in rows
        ]
        self._kernel, self._m, self._n, self._k = kernel, m, n, k
        self._a = upload(stack, b"".join(a[i % len(a)] for i in range(m)))
        self._b = upload(stack, b"".join(b))
        self._c = upload(stack, b"\xff" * (4 * m * n))  # NaN, so that a skipped element shows

    def launch(self) -> None:
        grid = -(-self._n // _TILE), -(-self._m // _TILE), 1
        values = int(self._a), int(self._b), int(self._c), self._m, self._n, self._k
        types = (ctypes.c_void_p,) * 3 + (ctypes.c_uint,) * 3
        cuda.call("cuLaunchKernel", self._kernel, *grid, _TILE, _TILE, 1, 0, 0, (values, types), 0)

    def compare(self) -> str | None:
        width = 4 * self._n
        data = download(self._c, self._m * width)
        for i in range(self._m):
            got, expected = (
                data[i * width : (i + 1) * width],
                self._expected[i % len(self._expected)],
            )
            if got != expected:
                pairs = zip(array("f", got), array("f", expected), strict=True)
                for j, (value, right) in enumerate(pairs):
                    if value != right:  # the bytes also differ between 0 and -0
                        size = f"{self._m} x {self._n} x {self._k}"
                        return f"element ({i}, {j}) of a {size} product is {value:g}, not {right:g}"
        return None
