"""The calls that hand work to another thread or process, where a tape sees no op."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from nbtensor.recording.op_facts import named
from nbtensor.replay.gaps.code import Code, Function, called_name, last_name
from nbtensor.replay.gaps.namespace import Namespace
from nbtensor.replay.gaps.reads import Reads
from nbtensor.replay.gaps.stores import filled, stores, uses

_WORKERS = named("Thread Timer Process")
_SUBMITS = named("""
    submit map imap imap_unordered starmap apply_async map_async starmap_async
    to_thread run_in_executor start_new_thread parallel_apply
""")
_SENDS, _RECEIVES = named("put put_nowait send"), named("get get_nowait recv")
_MENTION = re.compile(rf"({'|'.join(_WORKERS)})\s*[()]|\.({'|'.join(_SUBMITS | _SENDS)})\(")


class Handoff(NamedTuple):
    call: ast.Call
    #: The expressions that the other thread is given.
    given: list[ast.expr]
    #: The user's functions that it runs.
    functions: list[Function]
    #: Where its results come back.
    origins: set[ast.AST]


def may_have_threads(namespace: Namespace) -> bool:
    """A quick test, so that most programs need not be parsed."""
    return any(_MENTION.search(line) for lines in namespace.files.values() for line in lines)


def handoffs(code: Code, reads: Reads) -> Iterator[Handoff]:
    calls = [node for node in code.nodes if isinstance(node, ast.Call)]
    classes = (node for node in code.nodes if isinstance(node, ast.ClassDef))
    subclasses = {node.name: node for node in classes if _WORKERS.intersection(map(last_name, node.bases))}
    called = (function for call in filter(code.is_taped, calls) for function in code.functions_called(call))
    in_block = set(code.with_callees(called))
    taped = {call for call in calls if code.is_taped(call) or code.scope_of(call) in in_block}
    for call in calls:
        name = called_name(call)
        if call in code.sites or call in code.callees:  # the tape saw its ops
            continue
        is_submitted = name in _SUBMITS and isinstance(call.func, ast.Attribute) and call in taped
        given = [*call.args, *(word.value for word in call.keywords)]
        if name in subclasses:
            runs = [run for run in code.methods.get("run", ()) if code.parents[run] is subclasses[name]]
            yield Handoff(call, given, runs, stores(code, runs))
        elif name in _WORKERS or is_submitted:
            yield _running(code, reads, call, given)
        elif name in _SENDS and call in taped:
            received = (other for other in taped if called_name(other) in _RECEIVES and not other.args)
            yield Handoff(call, call.args, [], set(received))


def _running(code: Code, reads: Reads, call: ast.Call, given: list[ast.expr]) -> Handoff:
    functions, origins = [], set[ast.AST]([call] if called_name(call) in _SUBMITS else [])
    for at, target in enumerate(given):
        args: list[ast.expr] = given[at + 1 :]
        if isinstance(target, ast.Call) and called_name(target) == "partial" and target.args:
            args[:0] = target.args[1:]
            target = target.args[0]
        args = [item for arg in args for item in (arg.elts if isinstance(arg, ast.Tuple) else [arg])]
        bindings = code.bindings_of(target) if isinstance(target, ast.Name) else []
        passed = (node for bound in bindings if isinstance(bound, ast.arg) for node in reads.passed(bound))
        for function in (function for node in (target, *passed) for function in code.functions_named(node)):
            functions.append(function)
            origins |= uses(code, map(last_name, filled(code, function, args)), call)
    return Handoff(call, given, functions, origins | stores(code, functions))
