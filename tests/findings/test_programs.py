import pytest

from nbtensor.findings import KINDS

from .programs import (  # noqa: F401
    PROGRAMS,
    healthy_models,
    healthy_numbers,
    healthy_training,
    leaks,
    losses,
    mixed_faults,
    nans,
    paths,
    reported,
    reported_more,
    sizes,
    steps,
    writes,
)

FAULTY = [name for name, program in PROGRAMS.items() if program.kind]
HEALTHY = [name for name, program in PROGRAMS.items() if not program.kind]

# A diagnosis that fails only warns.
pytestmark = pytest.mark.filterwarnings("error:The check for")


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_gets_one_finding_of_its_kind_on_its_line(name, record, culprits):
    program = PROGRAMS[name]
    (finding,) = record(program.run, program.raises).diagnose()
    assert finding.kind == program.kind
    assert finding.source.file == program.run.__code__.co_filename
    assert finding.source.line in culprits(program.run)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_program_gets_none(name, record):
    assert record(PROGRAMS[name].run).diagnose() == []


def test_every_kind_has_programs():
    with_files_of_their_own = {"incomplete", "uninitialised"}
    assert {PROGRAMS[name].kind for name in FAULTY} == set(KINDS) - with_files_of_their_own
