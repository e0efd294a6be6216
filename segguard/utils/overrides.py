"""Temporary overrides of global values. `import segguard` loads this, so it uses only the standard library."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def temporary_attribute(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace an existing attribute of a module, class or object inside the block."""
    previous_value = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, previous_value)


@contextmanager
def temporary_environment(**variables: str) -> Iterator[None]:
    """Set environment `variables` inside the block, and restore the whole environment after it."""
    previous_environment = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - previous_environment.keys():
            del os.environ[name]
        os.environ.update(previous_environment)
