import pytest

import nbtensor as nt
from nbtensor.api.tape import recording_of
from nbtensor.axes import axes_of, declare, gathering
from nbtensor.capture import functions


@pytest.fixture(autouse=True)
def _rules_must_not_raise(monkeypatch):
    monkeypatch.setattr(gathering, "UNKNOWN_FORM", ())


class Read:
    """A tape's axes, by the names of its values."""

    def __init__(self, tape):
        self.tape, self.recording, self.declarations = tape, recording_of(tape), []

    @property
    def axes(self):
        return axes_of(self.recording, self.declarations)

    def __getitem__(self, key):
        return " ".join(name or "?" for name in self.axes.names(self.tape[key]))

    def label(self, key, /, *names, tokenizer=None, **labels):
        self.declarations = declare(self.tape[key], self.declarations, names, labels, tokenizer)

    def labels(self, key):
        return self.axes.label_lists(self.tape[key])


@pytest.fixture
def read():
    """Takes a tape, or a function to record."""

    def make(program):
        if not callable(program):
            return Read(program)
        with nt.GradientTape() as tape:
            program()
        return Read(tape)

    return make


@pytest.fixture(params=["opened", "one op"])
def multi_head(request, monkeypatch):
    """`nn.MultiheadAttention` as each release of torch has it recorded."""
    if request.param == "one op":
        monkeypatch.setattr(functions, "CAN_REDISPATCH", False)
    functions.describe.cache_clear()
    yield
    functions.describe.cache_clear()
