import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def memory_path():
    """For tests that open thousands of stores, whose real syncs would only cost time."""
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="es-") as folder:
        yield Path(folder)
