"""The scene, as JSON types. `extension/src/viewer/model/scene.ts` says what each field means to the viewer.

Saved notebooks and files hold scenes, so no key may be renamed. Two keep older words: "glance" is a preview,
and "account" is the explanation of a step. A position, such as `at`, is a number of steps done.
"""

from typing import Any, Literal, NotRequired, TypedDict

#: Any other request or answer.
Json = dict[str, Any]


class Preview(TypedDict, total=False):
    """Why a tensor is `missing`, or else its `numbers` or a thumbnail's `cells`, in rows and columns."""

    missing: str
    rows: int
    columns: int
    numbers: list[Any]
    cells: str
    #: The magnitude from which a cell has the darkest shade.
    limit: float
    part: str
    image: str
    dead: list[list[int]]
    nan: int
    inf: int


# `total`, `glance`, `sum` and `data` are indices into the scene's table of previews.
Arrival = TypedDict("Arrival", {"at": int, "from": str, "count": int, "glance": int, "sum": int})
Gradient = TypedDict(
    "Gradient",
    {"pass": int, "seeded": bool, "first": int, "last": int, "total": int, "arrivals": list[Arrival]},
)
Flow = TypedDict("Flow", {"pass": int, "first": int, "last": int, "glance": NotRequired[int]})
Edit = TypedDict("Edit", {"value": int, "pass": int | None, "op": int | None})


class Tangent(TypedDict):
    at: int
    glance: int


class Value(TypedDict):
    index: int
    name: str
    shape: list[int]
    axes: NotRequired[list[str | None]]
    labelled: NotRequired[bool]
    text: NotRequired[str]
    dtype: str
    device: str
    requiresGrad: bool
    kind: str
    state: int
    at: int
    data: int
    tangent: Tangent | None
    gradients: list[Gradient]
    omitted: NotRequired[list[list[int]]]


class Attention(TypedDict):
    op: int
    value: int
    name: str


class Failure(TypedDict):
    at: int
    error: str
    shapes: list[str]


class Item(TypedDict):
    """What a node and a fold both have."""

    id: str
    parent: str | None
    kind: str
    title: str
    at: int
    values: list[int]
    path: NotRequired[str]
    transfer: NotRequired[str]
    failure: NotRequired[Failure]


class Node(Item):
    label: str
    constants: str
    outputs: int
    op: NotRequired[int]
    call: NotRequired[str]
    undrawn: NotRequired[int]


class Fold(Item):
    type: str
    first: int
    last: int
    sealed: bool
    count: NotRequired[int]
    turn: NotRequired[int]


class Edge(TypedDict):
    source: str
    target: str
    at: int
    carries: bool
    flows: list[Flow]


class Span(TypedDict):
    excerpt: int
    start: list[int]
    end: list[int]


class Site(TypedDict):
    name: str
    expression: str
    span: Span | None
    caller: NotRequired[int]
    function: NotRequired[str]


class Call(TypedDict):
    function: str
    span: Span | None
    caller: NotRequired[int]


class Excerpt(TypedDict):
    file: str
    first: int
    lines: list[str]


class Finding(TypedDict):
    kind: str
    message: str
    fix: str
    step: int
    op: int | None
    path: list[list[int]]


class Report(TypedDict):
    found: list[Finding]
    count: int
    failures: list[str]
    customs: list[str]
    checkable: bool
    checked: bool


class Explanation(TypedDict):
    """`extension/src/viewer/model/explanation.ts` describes the parts."""

    parts: list[Json]
    ahead: NotRequired[list[Json]]
    note: NotRequired[str]
    saved: NotRequired[str]
    latex: NotRequired[str]


class Session(TypedDict):
    revision: int
    status: Literal["paused", "running", "finished", "raised", "closed"]
    reason: str
    dropped: int
    planned: dict[str, int]
    editable: list[int]
    waiting: list[int]
    breakpoints: list[Json]


class Scene(TypedDict):
    nodes: list[Node]
    folds: list[Fold]
    edges: list[Edge]
    open: list[str]
    values: dict[str, Value]
    glances: list[Preview]
    accounts: dict[str, Explanation]
    findings: Report | None
    hasParameters: bool
    passes: int
    runs: list[list[Any]]
    opSites: list[int]
    #: On a long tape, this holds `runs` and `opSites`, which are then empty.
    packed: NotRequired[Json]
    sites: list[Site]
    calls: list[Call]
    excerpts: list[Excerpt]
    timed: bool
    shapesOnly: bool
    devices: list[str]
    errors: list[str]
    notes: list[str]
    edits: list[Edit]
    changeable: list[int]
    noReplay: str | None
    attention: NotRequired[list[Attention]]
    #: How many times `nt.interact` has replaced the tape.
    rerun: NotRequired[int]
    session: NotRequired[Session]
