"""Version 1 of the manifest. It shares no type with `recording`, so changes there cannot alter the format.

A record refers to another by its index in the manifest's list of those. A field at its default is left out.
"""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

FORMAT = "nbtape"
VERSION = 1

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Index = Count
Shape = Annotated[tuple[Count, ...], Meta(max_length=64)]


class Header(Struct):
    """What every version's manifest has."""

    format: str
    version: Annotated[int, Meta(ge=1)]


class Record(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    pass


class Tagged(Record, tag=str.lower):
    pass


class Dense(Tagged):
    """Its numbers are the safetensors entry named by its own index."""

    dtype: str
    shape: Shape
    #: Its axes in the entry's order, which is their order in memory.
    order: Shape = ()
    #: The axes along which it is expanded. They have length 1 in the entry.
    expanded: Shape = ()


class Sparse(Tagged):
    layout: Literal["sparse_coo", "sparse_csr", "sparse_csc", "sparse_bsr", "sparse_bsc"]
    shape: Shape
    #: Its indices, then its values.
    parts: tuple[Index, ...]
    coalesced: bool = False


class Quantized(Tagged):
    dtype: str
    shape: Shape
    bytes: Index
    scales: Index
    zero_points: Index
    axis: Count | None = None


Tensor = Dense | Sparse | Quantized


class Reference(Tagged):
    to: Literal["value", "tensor", "numpy-array", "numpy-scalar"]
    index: Index


class Compound(Tagged):
    kind: Literal["list", "tuple", "size", "dict", "slice", "range", "complex"]
    items: list[Argument]


class Constant(Tagged):
    """`text` is such as "nan", "float16" or "cuda:0". Of an "object", it is only the name of the class."""

    kind: Literal["float", "ellipsis", "dtype", "device", "layout", "memory_format", "object"]
    text: str = ""


Argument = None | bool | int | float | str | Reference | Compound | Constant


class Source(Record):
    file: str
    line: Count
    text: str
    column: Count
    end_line: Count
    end_column: Count
    expression: str
    function: str


class Sketch(Record):
    shape: Shape
    dtype: str
    numbers: Index
    thumbnail: Index
    block: tuple[Count, Count]


class Group(Record):
    kind: Literal["module", "function", "optimizer", "derivative", "recompute"]
    name: str
    type: str
    parent: Index | None = None
    source: Index | None = None
    outputs: tuple[Index, ...] = ()


class Member(Record):
    type: str
    file: str
    training: bool
    trainable: tuple[str, ...] = ()


class Saved(Record):
    name: str
    shape: Shape
    dtype: str
    nbytes: Count
    value: Index | None = None


class Op(Record):
    name: str
    function: str
    kind: Literal["torch", "custom", "opaque", "derivative"] = "torch"
    args: list[Argument] = field(default_factory=list)
    kwargs: dict[str, Argument] = field(default_factory=dict)
    inputs: tuple[Index, ...] = ()
    outputs: tuple[Index, ...] = ()
    source: Index | None = None
    callers: tuple[Index, ...] = ()
    module: str = ""
    group: Index | None = None
    grad_enabled: bool = True
    autocast: str | None = None
    differentiable: tuple[Index, ...] = ()
    saved: tuple[Saved, ...] = ()
    random_state: Index | None = None
    error: str | None = None
    overridden: bool = False
    seconds: float | None = None
    #: By position in `inputs`.
    jacobians: dict[Index, Index] = field(default_factory=dict)


class Contribution(Record):
    op: Index
    grad: Index | None = None
    positions: tuple[Index, ...] = ()
    sketch: Index | None = None


class Gradient(Record):
    total: Index | None = None
    contributions: tuple[Contribution, ...] = ()
    edited: bool = False
    partial: bool = False
    sketch: Index | None = None


class Value(Record):
    name: str
    shape: Shape
    dtype: str
    requires_grad: bool
    kind: Literal["input", "leaf", "parameter", "buffer", "result"] = "result"
    device: str = "cpu"
    data: Index | None = None
    op: Index | None = None
    previous: Index | None = None
    next: Index | None = None
    storage: int = 0
    memory: tuple[int, Count, Shape, bool] | None = None
    #: For a gradient that the program got: an event's index, or a pass's and an index into its `asked`.
    origin: Annotated[tuple[Index, ...], Meta(max_length=2)] = ()
    grad_of: Index | None = None
    hooked: bool = False
    tangent: Index | None = None
    edited: bool = False
    computed: Index | None = None
    #: By pass.
    gradients: dict[Index, Gradient] = field(default_factory=dict)
    sketch: Index | None = None


class Step(Record, array_like=True):
    phase: Literal["forward", "backward", "tangent"]
    op: Index
    pass_index: Index | None = None


class Request(Record):
    seeds: tuple[tuple[Index, Reference | None], ...]
    asked: tuple[Index | None, ...] | None
    accumulates: bool
    create_graph: bool
    retain_graph: bool


class Pass(Record):
    position: Count
    source: Index | None = None
    roots: tuple[Index, ...] = ()
    error: str | None = None
    failed: Index | None = None
    request: Index | None = None
    planned: Count | None = None
    added_to: tuple[Index, ...] = ()


class Branch(Record):
    args: list[Argument]
    kwargs: dict[str, Argument]
    answer: bool


class Event(Record):
    kind: Literal["escape", "grad-read", "grad-set", "module", "optimizer", "backward", "pause"]
    position: Count
    source: Index | None = None
    value: Index | None = None
    detail: str = ""
    branch: Branch | None = None
    request: Index | None = None
    assigned: Index | None = None


class Manifest(Record):
    format: str
    version: int
    #: How many safetensors files there are.
    shards: Count
    tensors: list[Tensor]
    sketches: list[Sketch]
    sources: list[Source]
    requests: list[Request]
    ops: list[Op]
    values: list[Value]
    steps: list[Step]
    passes: list[Pass]
    groups: list[Group]
    events: list[Event]
    modules: dict[str, Member]
    files: dict[str, list[str]]
    names: dict[str, Index]
    notes: list[str]


class Declaration(Struct, omit_defaults=True):
    value: Index
    names: tuple[str | None, ...]
    labels: dict[Index, tuple[str, ...]] = {}
    token_axis: Index | None = None
    tokens: dict[Count, str] = {}


class Held(Struct):
    value: Index | None
    path: str
    requires_grad: bool
    has_grad: bool
    rate: float | None
    is_reduced: bool
    weight_decay: float | None


class OptimizerState(Struct):
    number: Count
    held: tuple[Held, ...]


class Extras(Struct, omit_defaults=True):
    """What the manifest has no field for. A reader skips the fields that it does not know."""

    #: By value, how many of its elements nothing had written yet.
    uninitialised: dict[Index, Count] = {}
    #: The file names that start at site-packages. Findings tell a library's code from the user's by this.
    libraries: list[str] = []
    #: What `tape.label` was told.
    declarations: list[Declaration] = []
    # These four are by event.
    training: dict[Index, bool] = {}
    dropout_off: list[Index] = []
    reader: dict[Index, str] = {}
    optimizer: dict[Index, OptimizerState] = {}
