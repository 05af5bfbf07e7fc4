import os

# Tests run side by side, and several start many processes.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# A connection cannot be polled for weeks, and the hub's client would raise OverflowError.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

import pytest
from hypothesis import settings

from support.kits import make_kits

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture
def kits(tmp_path):
    """Found a federation: `kits("abc", run={...})` gives the clients' kits by name."""
    return lambda names="abcde", **settings: make_kits(tmp_path / "federation", names, **settings)
