"""However a session ends, its thread, hooks and tensors go."""

import _thread
import contextlib
import gc
import signal
import threading
import weakref

import pytest
import torch

import nbtensor as nt


def paused_in(phase, log):
    def program():
        x = torch.ones(3, requires_grad=True)
        h = x.exp()
        log.extend([weakref.ref(x), weakref.ref(h)])
        try:
            (h * h).sum().backward()
            log.append("went on")
        except Exception:
            log.append("caught")
        finally:
            log.append(float(torch.ones(()) + 1))

    session = nt.live(program)
    session.break_at("mul", phase=phase)
    session.resume()
    return session


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_closing_unwinds_the_program_and_keeps_the_tape(phase, programs):
    session = paused_in(phase, log := [])
    session.close()
    session.close()
    assert (session.finished, session.result, session.step(), programs()) == (True, None, None, [])
    assert [log[0](), log[1](), *log[2:]] == [None, None, 2.0]
    assert (phase, "mul") in [(step.phase, step.op.name) for step in session.tape.steps]
    assert "failed" not in str(session.tape)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_dropping_a_session_ends_it_even_if_a_breakpoint_refers_to_it(phase, programs):
    def start():
        session = paused_in(phase, log)
        session.break_at(when=lambda step: session.finished)

    log = []
    start()
    gc.collect()
    assert (programs(), log[1]()) == ([], None)


@pytest.mark.parametrize("advance", ["step", "resume"])
def test_the_programs_exception_is_raised_once(advance):
    session = nt.live(lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        for _ in range(3):
            getattr(session, advance)()
    assert (session.finished, session.step()) == (True, None)
    assert session.tape.ops[-1].error


def test_close_never_raises_what_the_program_does():
    def program():
        try:
            torch.ones(1)
        finally:
            raise ValueError("in clean-up")

    with nt.live(program) as session:
        session.step()
    assert session.resume() is None


def spin(started):
    started.set()
    while True:
        pass


def train(started):
    started.set()
    while True:
        torch.ones(1, requires_grad=True).exp().sum().backward()


@pytest.fixture
def interruptible():
    """A process that a shell has started in the background ignores interrupts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("program", [spin, train])
def test_an_interrupt_ends_a_program_that_would_never_stop(program, programs, interruptible):
    started = threading.Event()
    session = nt.live(program, started)
    interrupter = threading.Thread(target=lambda: started.wait() and _thread.interrupt_main())
    interrupter.start()
    with pytest.raises(KeyboardInterrupt):
        session.resume()
    interrupter.join()
    assert (session.finished, programs()) == (True, [])


def test_a_program_that_swallows_the_closing_is_stopped_at_its_next_op():
    def program():
        with contextlib.suppress(BaseException):
            torch.ones(1)
        log.append(torch.ones(1))

    log = []
    with nt.live(program) as session:
        session.step()
    assert log == []


def test_a_program_cannot_step_itself():
    session = nt.live(lambda: session.step())
    with pytest.raises(RuntimeError, match="inside its own program"):
        session.resume()


def test_python_exits_cleanly_with_a_session_paused_in_backward(fresh_python):
    printed = fresh_python("""
        import torch, nbtensor as nt

        def program():
            try:
                torch.ones(2, requires_grad=True).exp().sum().backward()
            finally:
                print("unwound")

        session = nt.live(program)
        session.break_at(phase="backward")
        session.resume()
    """)
    assert printed == "unwound\n"


def test_a_profiler_still_works_after_a_session_is_closed(fresh_python):
    script = """
        import cProfile, faulthandler, torch, nbtensor as nt
        faulthandler.dump_traceback_later(120, exit=True)
        with nt.live(lambda: torch.ones(2).sin().cos()) as session:
            session.step()
        print(cProfile.Profile().runcall(lambda: 6 * 7))
    """
    assert fresh_python(script) == "42\n"
