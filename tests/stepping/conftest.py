import gc
import threading

import pytest
import torch

ORIGINAL_CALL = torch.nn.Module._call_impl


def _programs():
    return [thread for thread in threading.enumerate() if thread.name == "nbtensor live"]


@pytest.fixture
def programs():
    """Lists the threads of live sessions."""
    return _programs


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    yield
    if _programs():
        gc.collect()
    assert not _programs()
    assert torch.nn.Module._call_impl is ORIGINAL_CALL
