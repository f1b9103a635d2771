"""The Parameters tab's rows. `extension/src/viewer/parameters/index.tsx` describes the fields."""

from nbtensor.common.words import number_text
from nbtensor.findings.parameters import FAULTS, parameter_rows, summary
from nbtensor.recording import Recording
from nbtensor.view.schema import Json


def parameters(recording: Recording) -> Json:
    if recording.is_cut:
        return {"summary": "Recording stopped at max_ops, before the parameters' fate was known", "rows": []}
    rows = parameter_rows(recording)
    return {
        "summary": summary(rows) or "No module with parameters ran, and no optimiser stepped",
        "rows": [
            {
                "name": row.name,
                "gradient": _text(row.grad_norm),
                "optimizer": row.optimizer,
                "update": _text(row.update_norm),
                "verdict": row.verdict,
                "fault": row.verdict in FAULTS,
            }
            for row in rows
        ],
    }


def has_parameters(recording: Recording) -> bool:
    return any(member.trainable for member in recording.modules.values()) or any(
        event.kind == "optimizer" for event in recording.events
    )


def _text(norm: float | None) -> str | None:
    return None if norm is None else number_text(norm, 3)
