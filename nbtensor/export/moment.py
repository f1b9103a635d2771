"""What the print renderer shows after so many steps, as extension/src/viewer/model/moment.ts has it."""

from dataclasses import dataclass

from nbtensor.export.picture import Card, Link, Picture
from nbtensor.export.text_metrics import nonfinite_label, preview_text
from nbtensor.recording import Recording
from nbtensor.recording.shared_source import shared_source
from nbtensor.view.schema import Arrival, Flow, Gradient, Preview, Value

PARTIAL = " + …"
_MAX_TERMS = 3


@dataclass(frozen=True)
class Reading:
    """What a card shows of one of a value's three roles: "data", "tangent" or "gradient"."""

    role: str
    #: Whether the value can have one at all.
    expected: bool
    #: None until the timeline gets there.
    preview: Preview | None = None
    partial: bool = False
    #: Whether it is from an earlier pass, since the current one does not reach this value.
    stale: bool = False
    #: On a worksheet, the number of the question that asks for it.
    question: int | None = None

    @property
    def text(self) -> str:
        digits = (preview_text(self.preview) or "…") if self.preview else "seed" * self.partial
        return digits + PARTIAL * self.partial


def may_have_gradient(value: Value) -> bool:
    return value["requiresGrad"] or bool(value["gradients"]) or "omitted" in value


class Moment:
    def __init__(self, recording: Recording, picture: Picture, position: int) -> None:
        self.position, self._picture, self._previews = position, picture, picture.scene["glances"]
        done = recording.steps[:position]
        self._pass = next((step.pass_index for step in reversed(done) if step.phase == "backward"), None)
        #: The phase of the step just done, the card where it was done, and its line of code or its error.
        self.phase, self.card, self.code, self.caption = "", None, "", "Start"
        if done:
            step = done[-1]
            self.phase, self.card = step.phase, picture.card_of(step.op.index)
            shared = shared_source(recording)
            self.code = " ".join(shared.source(step.op.source).text.split()) if step.op.source else ""
            self.code = shared.message(step.op.error) if step.op.error else self.code
            pass_index = step.pass_index if step.phase == "backward" else None
            # For each step, whether it is of this phase and this pass.
            sweep = [s.phase == step.phase and pass_index in (None, s.pass_index) for s in recording.steps]
            self.caption = f"{step.phase.title()} {sum(sweep[:position])} of {sum(sweep)} · {step.op.name}"
            if pass_index is not None and len(recording.passes) > 1:
                self.caption += f" · pass {pass_index + 1} of {len(recording.passes)}"
        if recording.is_cut:
            self.caption += " · recording stopped at max_ops"

    def reading(self, value: Value, role: str) -> Reading:
        if role == "data":
            reached = value["at"] <= self.position
            return Reading(role, True, self._previews[value["data"]] if reached else None)
        if role == "tangent":
            found = value["tangent"]
            shown = self._previews[found["glance"]] if found and found["at"] <= self.position else None
            return Reading(role, bool(found), shown)
        if self._is_omitted(value):
            return Reading(role, True, {"missing": "not loaded"})
        gradient = self._gradient(value)
        if gradient is None:
            return Reading(role, may_have_gradient(value))
        complete, sums = self.position >= gradient["last"], [part["sum"] for part in self._arrived(gradient)]
        index = gradient["total"] if complete else sums[-1] if sums else None
        stale = self._pass is not None and gradient["pass"] < self._pass
        return Reading(role, True, None if index is None else self._previews[index], not complete, stale)

    def alarm(self, card: Card) -> str | None:
        if "failure" in card.item and card.item["failure"]["at"] <= self.position:
            return "failed"
        values, roles = self._picture.values(card), ("data", "tangent", "gradient")
        labels = {nonfinite_label(self.reading(value, role).preview) for value in values for role in roles}
        return next((label for label in ("NaN", "inf") if label in labels), None)

    def is_active(self, link: Link) -> bool:
        """Whether the step just done went along this link."""
        if link.target is not self.card:
            return False
        if self.phase == "backward":
            return any(flow["last"] >= self.position for flow in self._flows(link))
        return self.phase == "forward" or link.carries

    def is_reversed(self, link: Link) -> bool:
        """A link points back at its source once a gradient has gone along it."""
        return bool(self._flows(link)) and (self.phase == "backward" or not self.is_active(link))

    def contribution(self, link: Link) -> Preview | None:
        """What the current pass has sent back along a link, if that is a single contribution."""
        flows = self._flows(link) if self.is_reversed(link) else []
        return self._previews[flows[0]["glance"]] if len(flows) == 1 and "glance" in flows[0] else None

    def addition(self, card: Card) -> str | None:
        """How a card's contributions add up, if this step has given it a second or a later one."""
        for gradient in filter(None, map(self._gradient, self._picture.values(card))):
            arrived = self._arrived(gradient)
            if len(arrived) > 1 and arrived[-1]["at"] == self.position:
                terms = [part["glance"] for part in arrived]
                terms = terms if len(terms) <= _MAX_TERMS else [arrived[-2]["sum"], terms[-1]]
                *digits, total = (preview_text(self._previews[i]) or "" for i in (*terms, arrived[-1]["sum"]))
                if not total or "missing" in self._previews[arrived[-1]["sum"]]:
                    return f"sum of {sum(part['count'] for part in arrived)}"
                return f"{' + '.join(digits)} = {total}".replace("+ -", "+ -" if "j" in total else "− ")
        return None

    def _gradient(self, value: Value) -> Gradient | None:
        """The newest that has begun. None if the current pass has yet to replace that one."""
        gradients = value["gradients"]
        begun = [gradient for gradient in gradients if gradient["first"] <= self.position]
        awaited = any(one["pass"] == self._pass and one["first"] > self.position for one in gradients)
        return begun[-1] if begun and not awaited and not self._is_omitted(value) else None

    def _is_omitted(self, value: Value) -> bool:
        """Whether the scene lacks the newest pass so far to reach the value."""
        current = -1 if self._pass is None else self._pass
        omitted = [min(last, current) for first, last in value.get("omitted", ()) if first <= current]
        return bool(omitted) and not any(omitted[-1] < one["pass"] <= current for one in value["gradients"])

    def _arrived(self, gradient: Gradient) -> list[Arrival]:
        return [arrival for arrival in gradient["arrivals"] if arrival["at"] <= self.position]

    def _flows(self, link: Link) -> list[Flow]:
        return [flow for flow in link.flows if flow["pass"] == self._pass and flow["first"] <= self.position]
