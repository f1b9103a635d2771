"""The kernel's side of the Why tab. `extension/src/viewer/why/answer.ts` gives the fields."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from nbtensor.api.tape import origin_of
from nbtensor.api.why import Why, analysis_of, asking, why_of
from nbtensor.common.words import shorten
from nbtensor.jupyter.request import ViewerRequest
from nbtensor.recording import Recording, Value
from nbtensor.recording.op_facts import enclosing
from nbtensor.replay.errors import ReplayError
from nbtensor.reports.why import path_text
from nbtensor.view.example import example
from nbtensor.view.numbers import encode
from nbtensor.view.schema import Json
from nbtensor.why import parts
from nbtensor.why.question import all_parameters, parameters_of

_MAX_EXAMPLES, _MAX_TERMS, _MAX_PATHS = 8, 12, 4
#: The terms' own gradients take a backward pass each, so they are measured only for this many.
_MAX_COMPARED = 6


def why(request: ViewerRequest) -> Json:
    """A part that cannot be worked out is left out, and a note says why."""
    fields, recording = request.fields, request.recording
    origin = origin_of(request.tape)
    origin.check_replayable("Why?")
    with refusing():
        label, values = _sources(recording, fields)
        answer = why_of(
            origin, request.tape.__getitem__, label, values, fields.get("index"), fields.get("pass")
        )
    analysis = analysis_of(answer)
    question = analysis.question
    found: Json = {
        "label": shorten(question.label),
        "index": None if question.index is None else list(question.index),
        "passes": question.passes,
        "total": encode(answer.total),
        "flows": _flows(recording, parts.of_total(answer.flows)),
        "notes": answer.notes,
    }
    for section in _examples, _terms, _paths:
        try:
            with asking():
                found |= section(recording, answer)
        except ReplayError as error:
            found["notes"] = list(dict.fromkeys([*found["notes"], str(error)]))
    return found


@contextmanager
def refusing() -> Iterator[None]:
    """The viewer shows a bad question's error as a sentence, without the name of its type."""
    try:
        yield
    except (IndexError, TypeError, ValueError) as error:
        raise ReplayError(str(error)) from None


def _sources(recording: Recording, fields: Json) -> tuple[str, list[Value]]:
    """A module stands for its parameters, or if it has none, for the value that is sent with it."""
    if module := fields.get("module"):
        groups = (group for group in enclosing(recording.ops[module["op"]]) if group.kind == "module")
        path = next((group.name for group in groups if shorten(group.name) == module["path"]), module["path"])
        if (parameters := parameters_of(recording, [path])) or "value" not in fields:
            return path, parameters
    if "value" not in fields:
        return all_parameters(recording)
    value = recording.values[fields["value"]]
    return value.name, [value]


def _examples(recording: Recording, answer: Why) -> Json:
    analysis = analysis_of(answer)
    found, axes = analysis.examples, analysis.batch_axes
    identities = {batch: identity for identity, batch in axes.batches.items()}
    owners = [identities[batch] for batch in found.batches for _ in range(batch.size)]
    listed = []
    for row in answer.ranking[:_MAX_EXAMPLES]:
        identity = owners[row["example"]]
        flows = parts.of_example(answer.flows, axes.by_value, identity, row["row"])
        part = _part(recording, f"example {row['example']}", row["share"], flows)
        listed.append(part | example(recording, identity, row["row"]))
        if len(listed) == 1 and len(owners) > 1:
            op = parts.singling_out(
                recording, answer.flows, axes.by_value, identity, row["row"], row["share"]
            )
            if op and op.outputs:
                listed[0]["through"] = shorten(op.outputs[0].name)
    return {"examples": listed, "exampleCount": len(owners), "rest": encode(found.rest)}


def _terms(recording: Recording, answer: Why) -> Json:
    terms, listed = answer.terms, []
    if len(terms) < 2:
        return {}
    by_size = sorted(range(len(terms)), key=lambda at: -_size(terms[at].share))
    for at in sorted(by_size[:_MAX_TERMS]):
        flows = parts.of_term(answer.flows, analysis_of(answer).terms[at])
        listed.append(_part(recording, shorten(terms[at].name), terms[at].share, flows))
    if len(terms) <= _MAX_COMPARED:
        for part, term, cosines in zip(listed, terms, answer.agreement.tolist(), strict=True):
            part |= {"norm": encode(term.norm), "cosines": list(map(encode, cosines))}
    return {"terms": listed, "termCount": len(terms)}


def _paths(recording: Recording, answer: Why) -> Json:
    listed = []
    for path in analysis_of(answer).paths(_MAX_PATHS):
        name = path_text([recording.values[at].name for at in path.values])
        listed.append(_part(recording, name, path.share, parts.of_path(answer.flows, path)))
    return {"paths": listed}


def _part(recording: Recording, name: str, share: float, flows: parts.EdgeFlows) -> Json:
    return {"name": name, "share": encode(share), "flows": _flows(recording, flows)}


def _flows(recording: Recording, flows: parts.EdgeFlows) -> list[list[object]]:
    """Each as the graph draws it. After writes that autograd does not see, an op uses a later state."""
    found: list[list[object]] = []
    for (index, op), flow in flows.items():
        if op is None:
            continue
        first, number = recording.values[index], None if flow is None else encode(flow)
        inputs = recording.ops[op].inputs
        chain = [first]
        while chain[-1] not in inputs and (later := chain[-1].next) and later.op and later.op.index < op:
            chain.append(later)
        chain = chain if chain[-1] in inputs else [first]
        users = [*(state.op.index for state in chain[1:] if state.op), op]
        for value, user in zip(chain, users, strict=True):
            found.append([value.index, value.op and value.op.index, user, number])
    return found


def _size(share: float) -> float:
    return math.inf if math.isnan(share) else abs(share)
