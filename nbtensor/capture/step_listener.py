"""How a live session hears of each step, so that it can pause the program there."""

from typing import Any, Protocol

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from nbtensor.capture.log import EnginePass, Node, OpCall


class StepListener(Protocol):
    """Each method is called on the program's own thread, and may block."""

    def before_call(self) -> None:
        """A torch call is about to run."""

    def after_op(self, call: OpCall, result: Any, arguments: Any) -> Any:
        """An op has run and been logged. Return the result that the program is to get."""

    def after_steps(self) -> None:
        """A call that is no op has returned. It may have added steps, as `backward` does."""

    def before_backward(self, outputs: list[Tensor]) -> None:
        """`backward` or `autograd.grad` is about to start from these tensors."""

    def hook_node(self, grad_fn: Any, node: Node) -> RemovableHandle:
        """The tape is hooking this node. Add a pre-hook to it, and return that hook's handle."""

    def after_node(self, number: int) -> None:
        """The node with this number has run, and its gradients have been logged."""

    def after_pass(self, run: EnginePass) -> None:
        """The engine has finished this pass, or has raised."""
