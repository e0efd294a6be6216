"""Directories of the checkout."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
STORED = FIXTURES / "stored/format-1"
