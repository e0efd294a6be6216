"""Process-wide state during a run: signal handlers, memory and CPUs.

SIGTERM, SIGINT and SIGHUP raise `Cancelled`, so that a cancelled job never exits 0 or 1.
"""

import ctypes
import gc
import os
import platform
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

import psutil

from segguard.errors import Cancelled, InputError

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # parameters of glibc's mallopt
REUSE_THRESHOLDS = {M_TRIM_THRESHOLD: 512 << 20, M_MMAP_THRESHOLD: 64 << 20}
DEFAULT_THRESHOLDS = {M_TRIM_THRESHOLD: 64 << 20, M_MMAP_THRESHOLD: 32 << 20}  # glibc's dynamic values under torch
CGROUP_LIMIT_PATHS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))

_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGHUP") if hasattr(signal, name)]
_received_signals: list[int] = []


@contextmanager
def handle_signals() -> Iterator[None]:
    """Install the signal handlers inside the block, and restore the caller's after it."""
    previous_handlers = {signal_number: signal.getsignal(signal_number) for signal_number in _SIGNALS}
    install_signal_handlers()
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            if handler is not None and signal.getsignal(signal_number) is not handler:
                signal.signal(signal_number, handler)
        try:
            raise_if_cancelled()
        finally:
            _received_signals.clear()


def install_signal_handlers() -> None:
    """Make the signals raise `Cancelled`. Lightning's handlers would end a test loop with exit code 0."""
    if threading.current_thread() is threading.main_thread():
        for signal_number in _SIGNALS:
            is_nohup = signal_number.name == "SIGHUP" and signal.getsignal(signal_number) is signal.SIG_IGN
            if not is_nohup:
                signal.signal(signal_number, _raise_cancelled)


def raise_if_cancelled() -> None:
    """Raise `Cancelled` again, in case a library or a destructor suppressed the handler's exception."""
    if _received_signals:
        raise Cancelled(_received_signals[0])


def _raise_cancelled(signal_number: int, _frame: FrameType | None) -> None:
    _received_signals.append(signal_number)
    raise Cancelled(signal_number)


@contextmanager
def manage_host_memory(device_type: str) -> Iterator[None]:
    """Under glibc, reuse freed memory inside the block and, on a CPU, raise where an allocation cannot fit."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    with _reuse_freed_memory(), ExitStack() as stack:
        if device_type == "cpu":  # CUDA reserves far more address space than it uses
            stack.enter_context(_limit_memory(get_available_memory()))
        yield


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within the host's memory and its cgroup's limit."""
    memory = psutil.Process().memory_info()
    anonymous_bytes = memory.rss - memory.shared
    limits = [path.read_text().strip() for path in CGROUP_LIMIT_PATHS if path.exists()]
    available_in_cgroup = [int(limit) - anonymous_bytes for limit in limits if limit.isdigit()]
    return min([psutil.virtual_memory().available, *available_in_cgroup]) + psutil.swap_memory().free


@contextmanager
def _reuse_freed_memory() -> Iterator[None]:
    """By default, every pass returns its large tensors to the kernel, and spends up to half its time on page faults."""
    libc = ctypes.CDLL(None)
    for parameter, value in REUSE_THRESHOLDS.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in DEFAULT_THRESHOLDS.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)


@contextmanager
def _limit_memory(additional_bytes: int) -> Iterator[None]:
    """Make an allocation beyond `additional_bytes` raise. Otherwise the kernel kills the process with no message."""
    import resource  # unavailable on Windows

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
    if soft_limit == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + additional_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))


@contextmanager
def freeze_garbage_collector() -> Iterator[None]:
    """Exclude existing objects from garbage collection, which takes 0.3 s to traverse torch and mmseg."""
    if gc.get_freeze_count():  # the caller's frozen objects must stay frozen
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def count_cpus() -> int:
    """Count the CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def import_object(name: str) -> Any:
    """Import `package.module` or `package.module:attribute`, looking in the working directory too."""
    module, _, attributes = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        imported: Any = import_module(module)
        for attribute in filter(None, attributes.split(".")):
            imported = getattr(imported, attribute)
    except Exception as error:
        raise InputError(
            f"Cannot import '{name}': {type(error).__name__}: {error}. Install it, add its directory to "
            "PYTHONPATH, or run segguard from that directory."
        ) from error
    return imported
