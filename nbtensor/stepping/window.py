"""Keeps the newest turns of a program of any length, within `max_ops` and `max_bytes`.

A recording is never cut. When the recorder that the session shows is nearly full, a second starts beside it,
and records the same calls. When the first is full, it is dropped and the second is shown, which has the last
few turns by then. A turn ends with a backward pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from copy import copy
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nbtensor.capture import (
    Function,
    Grads,
    Node,
    Observer,
    Recorder,
    active_modes,
    describe,
    push_mode,
    replace_mode,
    this_thread,
)
from nbtensor.common.torch_state import is_transforming, torch_function_off, unobserved
from nbtensor.common.words import counted
from nbtensor.recording.release import release
from nbtensor.stepping.dropped_ops import DroppedOp, NodeWatch, detach_from_tape
from nbtensor.stepping.shared_copies import SharedCopies
from nbtensor.stepping.span import NewBlock, Span
from nbtensor.stepping.worker import Worker

#: The share of a limit that the next recorder should hold by the time that it is shown.
_OVERLAP = 1 / 4
_MAX_SPANS = 3
_DROPPED = (
    "Earlier steps were dropped, to stay within max_ops and max_bytes. "
    "This tape starts after the program's first {}, and counts its steps and passes from there."
)


class Owner(Protocol):
    """What a window needs of its `Stepper`. Each method is called on the program's thread."""

    worker: Worker

    def has_edit_in_graph(self) -> bool:
        """Whether an edit waits for the gradient of a result. It needs the recorder that has its op."""

    def listen_in_waiting(self, recorder: Recorder) -> None:
        """This recorder is about to start, and may be shown later."""

    def after_drop(self, old: Recorder) -> None:
        """The window's recorder is now another."""

    def after_dropped_node(self, op: DroppedOp, is_first_node: bool, sent: Grads, given: Grads) -> None:
        """Backward has run a node that the window's recorder does not have."""


class Window(TorchFunctionMode, Observer):
    """It lies above its recorders among torch's modes, and so can start and stop them between two calls."""

    passive = True

    def __init__(self, new_block: NewBlock, max_ops: int) -> None:
        self._new_block, self._max_ops = new_block, max_ops
        #: Oldest first. The first is the one shown, and the others are waiting to be.
        self._spans = [Span(new_block, max_ops)]
        #: The recorder that is shown.
        self.recorder = self._spans[0].recorder
        self._copies = SharedCopies()
        self._copies.add(self.recorder.calls.copier)
        #: How many of the program's steps came before those of `recorder`.
        self.dropped_steps = 0
        self._owner: Any = None
        self._on_node = weakref.WeakMethod(self._after_node)
        #: The watches of all live nodes, and those among them that still refer to a tape.
        self._watches, self._attached = weakref.WeakSet[NodeWatch](), weakref.WeakSet[NodeWatch]()
        #: The modules that are running, outermost first.
        self._modules: list[nn.Module] = []
        self._opaque_depth = 0
        self._was_backward = self._turn_has_ended = self._was_edited = False
        #: How often edits have cost the waiting spans, since the last drop.
        self._restarts = 0

    @property
    def recorders(self) -> list[Recorder]:
        return [span.recorder for span in self._spans]

    def run(self, program: Callable[[], Any], owner: Owner) -> Any:
        """Record the program. Of all the blocks, only the one that is shown at its end is left as usual."""
        __tracebackhide__ = True
        self._owner = owner
        self._spans[0].block.__enter__()
        push_mode(self)
        try:
            try:
                owner.worker.allow_interruption(True)
                result = program()
            finally:
                owner.worker.allow_interruption(False)
                replace_mode(self, None)
                self._discard(self._spans[1:])
        except BaseException as error:
            self._spans[0].block.__exit__(type(error), error, error.__traceback__)
            raise
        else:
            self._spans[0].block.__exit__(None, None, None)
            return result
        finally:
            for watch in list(self._watches):
                watch.handle.remove()
            self._copies.remove(self.recorder.calls.copier)
            self._owner, self._spans = None, []

    def watch(self, grad_fn: Any, node: Node) -> None:
        """Call this for each node that the shown recorder hooks."""
        watch = NodeWatch(grad_fn, node, self._on_node)
        for watches in (self._watches, self._attached, self._spans[-1].awaiting):
            watches.add(watch)

    def note_edit(self) -> None:
        """Only the shown recorder knows of an edit, so those that are waiting must start again."""
        self._was_edited = True

    # The program's calls.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        role, kwargs = describe(func).role, kwargs or {}
        if role == "query" or not self._advance(role):
            return func(*args, **kwargs)
        if role == "get_grad":
            self._introduce(args[0])
        if role != "backward":
            return func(*args, **kwargs)
        self._was_backward = True
        result = func(*args, **kwargs)
        self._turn_has_ended = not kwargs.get("create_graph")
        return result

    def on_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        if self.recorder.paused:
            return run()
        self._modules.append(module)
        try:
            return run()
        finally:
            self._modules.pop()
            for span in self._spans:
                if span.inherited_modules > len(self._modules) and (scope := span.recorder.calls.scope):
                    span.inherited_modules, span.recorder.calls.scope = len(self._modules), scope.parent

    def on_opaque(self, function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        # `run` already names the recorders that it goes through, so they must not change until it returns.
        self._opaque_depth += 1
        try:
            result = run()
        finally:
            self._opaque_depth -= 1
        self._advance("op")
        return result

    def on_swap(self, tensor: Tensor) -> None:
        pass

    def _introduce(self, owner: Tensor) -> None:
        """A span that began after backward meets a `.grad` before its owner, and would not link the two."""
        if self.recorder.tracker.find(owner):
            for recorder in self.recorders[1:]:
                if not recorder.tracker.find(owner):
                    recorder.add_input(owner)
                    with torch_function_off():
                        if path := self.recorder.calls.paths.of_tensor(owner):
                            recorder.name(owner, *path)

    def _after_node(self, watch: NodeWatch, sent: Grads, given: Grads) -> None:
        owner = self._owner
        if owner is None or not owner.worker.is_current or this_thread.muted:
            return
        if not torch.is_grad_enabled():  # else the pass has `create_graph`, and another will follow it
            for span in self._spans:
                span.awaiting.discard(watch)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            watch.handle.remove()
        if watch.dropped is not None:
            node = self.recorder.node_map.find(torch._C._current_autograd_node())
            if node is None or node.call is None:
                owner.after_dropped_node(watch.dropped, watch.is_first_node, sent, given)

    # Starting and dropping spans.

    def _advance(self, role: str) -> bool:
        """Do what is due before a call. False inside a call that the recorders treat as a whole, or skip."""
        if self._opaque_depth or self.recorder.paused or is_transforming():
            return False
        spans, turn_has_ended = self._spans, self._turn_has_ended
        for span in spans:
            span.measure(self._was_backward)
            if turn_has_ended:
                span.end_turn()
        self._was_backward = self._turn_has_ended = False
        was_edited, self._was_edited = self._was_edited, False
        if len(spans) > 1 or self._needs_span(turn_has_ended):
            # An interrupt here would leave a recorder half started.
            self._owner.worker.allow_interruption(False)
            try:
                self._rearrange(role, turn_has_ended, was_edited)
            finally:
                self._owner.worker.allow_interruption(True)
        return True

    def _rearrange(self, role: str, turn_has_ended: bool, was_edited: bool) -> None:
        spans = self._spans
        if was_edited and spans[1:]:
            self._restarts += 1
            self._discard(spans[1:])
        if turn_has_ended:  # a span that began during this turn has only a part of it
            self._discard([span for span in spans[1:] if not span.began_at_turn_end])
        if self._needs_span(turn_has_ended):
            self._start_span(turn_has_ended)
        while len(spans) > 1 and role in ("op", "backward") and self._is_replaced(role == "backward"):
            self._drop_oldest()

    def _needs_span(self, turn_has_ended: bool) -> bool:
        shown, newest = self._spans[0], self._spans[-1]
        # The shown span knows best what a turn takes. A new one's first turn copies each constant too.
        is_nearly_full = any(
            own.room < own.limit * _OVERLAP + 2 * (usual.per_turn if turn_has_ended else usual.per_op)
            for own, usual in zip(newest.usages, shown.usages, strict=True)
        )
        if not is_nearly_full or len(self._spans) == _MAX_SPANS or self.recorder.calls.optimizer_steps:
            return False
        return turn_has_ended or not newest.is_in_long_turn

    def _is_replaced(self, for_backward: bool) -> bool:
        """Whether the time has come to show the second span."""
        shown, following = self._spans[:2]
        if not (shown.is_full(for_backward) or shown.has_sketches > following.has_sketches):
            return False
        if shown.awaiting and self._owner.has_edit_in_graph():
            return False
        if self._restarts > 1:  # with an edit in every turn, no span would ever get further
            return True
        # Keep a graph that awaits backward, as a GAN's generator does while its discriminator is trained.
        # If it is dropped after all, and backward reaches it later, its watches keep the breakpoints.
        is_needed = shown.has_graph_to_run if following.began_at_turn_end else shown.is_in_long_turn
        if is_needed and not following.turns and following.ops.room > 0:
            return False
        has_next_turn = following.began_at_turn_end and bool(following.recorder.node_map.nodes)
        return has_next_turn or (following.share_used >= _OVERLAP and not self.recorder.calls.optimizer_steps)

    def _start_span(self, at_turn_end: bool) -> None:
        span, shown = Span(self._new_block, self._max_ops, at_turn_end), self.recorder.calls
        recorder = span.recorder
        self._owner.listen_in_waiting(recorder)
        self._copies.add(recorder.calls.copier)
        with unobserved():
            recorder.tracker.unwritten.copy_from(shown.tracker.unwritten)
        with torch_function_off():
            span.block.__enter__()
            recorder.calls.block = shown.block
            # It has missed the calls of the modules that are running, so give it their paths and scopes.
            for module in self._modules:
                if not recorder.calls.paths.of_module(module) and (path := shown.paths.of_module(module)):
                    recorder.add_model(module, path)
        recorder.calls.scope, span.inherited_modules = _copy_of(shown.scope), len(self._modules)
        # Move it below the other recorders. The shown one pauses as a call returns, and all must have logged
        # the call by then.
        *modes, _ = active_modes(TorchFunctionMode)
        for mode in modes[modes.index(self._spans[-1].recorder) :]:
            replace_mode(mode, None)
            push_mode(mode)
        self._spans.append(span)

    def _drop_oldest(self) -> None:
        old, new = self._spans.pop(0).recorder, self._spans[0].recorder
        scope = old.calls.scope
        self._stop(old)
        old.recording.update()
        new.recording.update()
        detach_from_tape(self._attached)
        self._attached.clear()
        self.recorder, self._restarts = new, 0
        self.dropped_steps += len(old.recording.steps) - len(new.recording.steps)
        new.recording.add_note(_DROPPED.format(counted(self.dropped_steps, "step")))
        self._owner.after_drop(old)
        recording = weakref.ref(old.recording)
        # The modules that are running hold the old recorder and its scopes, and so would keep all its copies.
        old.clear()
        while scope is not None:
            scope.group, scope = None, scope.parent
        release(recording)

    def _discard(self, waiting: list[Span]) -> None:
        for span in waiting:
            self._spans[self._spans.index(span) - 1].awaiting |= span.awaiting
            self._spans.remove(span)
            self._stop(span.recorder)
            span.recorder.clear()

    def _stop(self, recorder: Recorder) -> None:
        """Its block is not left, since that of `%%tape` would go on to run a backward pass."""
        recorder.stop(None)
        recorder.on_each_result(None)
        recorder.hooks.listener = None
        self._copies.remove(recorder.calls.copier)


def _copy_of(scope: Any) -> Any:
    """The same scopes, for a recorder that has made no group of them yet."""
    if scope is None:
        return None
    scope = copy(scope)
    scope.parent, scope.group = _copy_of(scope.parent), None
    return scope
