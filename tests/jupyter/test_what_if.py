"""The kernel's answers to the what-if controls."""

import gc
import json
import weakref

import pytest
import torch

import nbtensor as nt
from nbtensor.jupyter.what_if import MAX_WHAT_IFS

from .test_widget import from_browser, in_kernel  # noqa: F401

SIGHT = {"scene": {"open": []}, "steps": {}}


@pytest.fixture
def tape():
    x, counts = torch.tensor(2.0, requires_grad=True), torch.tensor([1, 2])
    with nt.GradientTape() as tape:
        y = (x * x * counts).sum() if x > 0 else x
        y.backward()
    return tape


def ask(widget, kind, view="a", **request):
    (reply,) = from_browser(widget, {"id": "", "view": view, "kind": kind, "request": request})
    return json.loads(json.dumps(reply.get("answer", reply), allow_nan=False))


def change(widget, value, number, view="a", element=0):
    return ask(widget, "change", view, **SIGHT, changes={str(value.index): {str(element): number}})


def data(widget, value, view="a"):
    answer = ask(widget, "tensor", view, value=value.index, of="data")
    return answer.get("error") or answer["numbers"]


def test_changes_add_up_in_one_view_alone_until_it_is_reset(tape):
    widget, x, y = tape.show(), tape["x"], tape["y"]
    change(widget, x, 3)
    answer = change(widget, tape["counts"], 4, element=1)
    assert answer["standing"] == {"output": "y", "loss": 45, "slopes": {str(x.index): 30}}
    assert (data(widget, y), data(widget, y, view="b"), y.data.item()) == ([45], [12], 12)
    assert ask(widget, "reset", open=[])["glances"] == widget._scene["glances"]
    assert data(widget, y) == [12]


def test_a_refused_change_leaves_the_copy_as_it_was(tape):
    widget = tape.show()
    change(widget, tape["x"], 3)
    assert change(widget, tape["x"], -1)["error"].startswith("The branch on line")
    assert change(widget, tape["counts"], 0.5)["error"].startswith("The new value of counts does not fit")
    assert data(widget, tape["y"]) == [27]


def test_a_descent_that_overflows_is_still_answered(tape):
    answer = ask(tape.show(), "descend", **SIGHT, rate=-1e30)
    assert (answer["before"], answer["standing"]["loss"]) == (12, "inf")


def test_a_copy_that_was_let_go_is_never_answered_from_the_recording(tape):
    widget = tape.show()
    for view in range(MAX_WHAT_IFS + 1):
        change(widget, tape["x"], 3, str(view))
    assert "Press Reset" in data(widget, tape["y"], "0")
    assert data(widget, tape["y"], "1") == [27]


@pytest.mark.usefixtures("in_kernel")
def test_custom_code_runs_only_on_request_and_sees_the_copy_of_what_it_captures():
    calls, w = [], torch.tensor(2.0, requires_grad=True)

    @nt.custom_gradient
    def scaled(a):
        calls.append(None)
        return a * w.detach(), lambda grad: grad

    with nt.GradientTape() as tape:
        scaled(w * 1).backward()
    widget, leaf, gone = tape.show(tab="What if"), tape[w].index, weakref.ref(tape)
    del tape
    gc.collect()
    assert ask(widget, "sweep", value=leaf, range=[0, 4], asked=False) == {"withheld": True}
    assert len(calls) == 1
    points = ask(widget, "sweep", value=leaf, range=[0, 4], asked=True)["points"]
    assert len(points) >= 9 and all(y == x * x for x, y in points)

    ask(widget, "descend", **SIGHT, rate=0.1)
    from_browser(widget, {"views": 0, "view": "b"})
    gc.collect()
    assert gone() is None


def test_a_tape_that_cannot_replay_says_why(tape, tmp_path):
    assert tape.show()._scene["noReplay"] is None
    tape.save(tmp_path / "run.nbtape")
    loaded = nt.load(tmp_path / "run.nbtape")
    assert "loaded from a file" in loaded.show()._scene["noReplay"]
    assert "loaded from a file" in change(loaded.show(), loaded["x"], 3)["error"]

    shapeless = torch.ones(3, device="meta")
    with nt.GradientTape() as meta:
        shapeless * 2
    assert "no numbers for shapeless" in meta.show()._scene["noReplay"]


def test_only_what_the_program_starts_from_is_offered_and_a_new_layer_as_it_was_initialised():
    target = torch.tensor(1.0)
    with nt.GradientTape() as tape:
        layer, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1)
        loss = (layer(x) - target).sum()
        loss.backward()
        torch.optim.SGD(layer.parameters(), 0.1).step()
    widget = tape.show(depth=9)
    offered = {tape.values[index].name: tape.values[index] for index in widget._scene["changeable"]}
    assert offered.keys() == {"x", "layer.weight", "target"}
    assert change(widget, offered["layer.weight"], 5)["standing"]["loss"] == 4
