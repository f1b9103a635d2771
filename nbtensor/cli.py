"""The `nbtensor` command."""

import argparse
import builtins
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import SourceFileLoader
from itertools import count
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

from nbtensor.api.arguments import limit
from nbtensor.api.loaded_tape import load
from nbtensor.api.monitor import MAX_TAPES, shelf_for
from nbtensor.api.tape import Tape, recording_of
from nbtensor.api.watching import Watch
from nbtensor.capture import MAX_BYTES, MAX_OPS, Recorder
from nbtensor.export.formats import FORMATS
from nbtensor.file import archive
from nbtensor.file.places import fingerprint, local_path
from nbtensor.reports.text import summary

FINDINGS, ERROR, INTERRUPTED = 1, 2, 128 + signal.SIGINT
_SUFFIX = ".nbtape"


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    cut = words.index("--") if words[:1] in (["record"], ["watch"]) and "--" in words else len(words)
    options = _parser().parse_args(words[:cut])
    options.after_dashes = words[cut + 1 :]
    try:
        status: int = options.run(options)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        named = isinstance(error, OSError) and error.filename and error.strerror
        _say(f"error: {f'{error.filename}: {error.strerror}' if named else error}")  # type: ignore[attr-defined]
        return ERROR
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _say(f"error: {message}. See {self.prog} --help.")
        sys.exit(ERROR)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("nbtensor", description="Record PyTorch code on a gradient tape, and read the tape.")
    commands = parser.add_subparsers(required=True, metavar="{record,watch,export,diagnose}")
    record, watch, export, diagnose = (
        # With abbreviations, a script's own `--max` would be refused as ambiguous.
        commands.add_parser(
            run.__name__[1:],
            help=run.__doc__,
            description=run.__doc__,
            allow_abbrev=run in (_export, _diagnose),
        )
        for run in (_record, _watch, _export, _diagnose)
    )
    record.set_defaults(run=_record)
    record.add_argument("-o", "--output", help="the tape's path or URL (default: the script's name, here)")
    record.add_argument("--max-ops", type=int, default=MAX_OPS, help="stop recording after so many ops")
    record.add_argument("--max-bytes", type=int, default=MAX_BYTES, help="keep so many bytes of tensors")
    record.add_argument("script")
    arguments = record.add_argument(
        "arguments", nargs=argparse.REMAINDER, help=f"the script's, but for -o NAME{_SUFFIX} before any --"
    )
    arguments.required = False

    watch.set_defaults(run=_watch)
    watch.add_argument("-o", "--output", default=".", metavar="FOLDER", help="where tapes go (default: here)")
    watch.add_argument("--step", type=int, action="append", default=[], help="keep this step too")
    watch.add_argument(
        "--stop-on-nonfinite", action="store_true", help="stop before a NaN spoils the weights"
    )
    watch.add_argument("--max-tapes", type=int, default=MAX_TAPES, help="keep the tapes of so many alarms")
    watch.add_argument("--max-bytes", type=int, default=MAX_BYTES, help="keep so many bytes in each tape")
    watch.add_argument("script")
    watch.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's").required = False

    for command, run in (export, _export), (diagnose, _diagnose):
        command.set_defaults(run=run)
        command.add_argument("tape", help=f"a {_SUFFIX} file's path or URL")
        command.add_argument("--max-bytes", type=int, default=archive.MAX_BYTES, help="refuse a larger tape")
    export.add_argument("output", help=f"a file whose name ends in .{', .'.join(FORMATS)}")
    export.add_argument("--step", type=step, help='how many steps are done, or "all" for a picture of each')
    export.add_argument("--depth", type=int, help="how many levels of groups to unfold")
    export.add_argument("--quiz", action="store_true", help="in .html, ask for each gradient first")
    export.add_argument("--explain", action="store_true", help="put each step's chain rule under its picture")
    for command in record, watch, export:
        command.add_argument(
            "--include-source", action="store_true", help="keep whole source files, and any secret in them"
        )
    diagnose.add_argument("--ignore", action="append", default=[], metavar="KIND", help="leave this kind out")
    return parser


def step(text: str) -> int | str:
    return "all" if text.lower() == "all" else int(text)


def _record(options: argparse.Namespace) -> int:
    """Run a script and save its tape, even if it fails. The exit status is the script's."""
    script, arguments = Path(options.script), options.arguments
    output = options.output or _take_output(arguments) or script.with_suffix(_SUFFIX).name
    source, path = script.read_bytes(), local_path(output)
    # Checked now, since the script may run for long, and may change the working directory.
    if path is not None:
        _refuse_same(options.script, output)
        if not os.access(path.resolve().parent, os.W_OK):
            raise ValueError(f"Cannot write {output}: its folder is missing or read-only.")
        path = path.absolute()
    target = str(path or output)
    before = fingerprint(target)
    if before and (not _names_a_tape(str(path.resolve() if path else output)) or (path and path.is_dir())):
        raise ValueError(f"{output} exists and is no {_SUFFIX} file. Choose another output.")
    limits = limit("max_ops", options.max_ops, 1), limit("max_bytes", options.max_bytes, 0)
    recorder, process = Recorder(*limits, passive=True), os.getpid()
    try:
        code = compile(source, str(script.absolute()), "exec", dont_inherit=True)
    except SyntaxError as error:
        return _status_after(error.with_traceback(None))
    namespace = _become_script(code, [options.script, *arguments, *options.after_dashes])
    recorder.start(sys._getframe())
    recorder.stop(raised := _run_script(code, namespace))
    recorder.name_variables(namespace)
    status = _status_after(raised)
    # A process that the script forked comes here too.
    if os.getpid() == process:
        if fingerprint(target) not in (None, before):
            ending = next(end for end in _endings() if not fingerprint(_with_ending(target, end)))
            _say(f"{output} was written while the script ran, so the tape gets another name.")
            target, output = _with_ending(target, ending), _with_ending(output, ending)
        Tape(recorder.recording).include_source(options.include_source).save(target)
        _say(f"saved {output} ({summary(recorder.recording)})")
    return status


def _watch(options: argparse.Namespace) -> int:
    """Run a training script, print its alarms, and save each one's step. The exit status is the script's."""
    script, folder = Path(options.script), Path(options.output).absolute()
    shelf = shelf_for(["alarms", *options.step], options.max_tapes, options.max_bytes)
    try:
        code = compile(script.read_bytes(), str(script.absolute()), "exec", dont_inherit=True)
    except SyntaxError as error:
        return _status_after(error.with_traceback(None))
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write to {options.output}: it is read-only.")
    watch = Watch(shelf, folder / script.stem, options.stop_on_nonfinite, options.include_source, _say)
    namespace = _become_script(code, [options.script, *options.arguments, *options.after_dashes])
    process = os.getpid()
    with watch.run:
        raised = _run_script(code, namespace)
    status = _status_after(raised)
    if os.getpid() == process:
        _say(watch.summary())
    return status


def _names_a_tape(name: str) -> bool:
    return name.lower().endswith(_SUFFIX)


def _endings() -> Iterator[str]:
    yield _SUFFIX
    yield from (f"-{number}{_SUFFIX}" for number in count(2))


def _with_ending(name: str, ending: str) -> str:
    return os.path.splitext(name)[0] + ending


def _become_script(code: CodeType, argv: list[str]) -> dict[str, Any]:
    """Make this process the script's, as Python would. Returns the script's namespace."""
    # Unlike runpy's, this module outlives the run, and no frame of a library's comes between.
    main, file = ModuleType("__main__"), code.co_filename
    loader = SourceFileLoader("__main__", file)
    vars(main).update(__file__=file, __cached__=None, __loader__=loader, __builtins__=builtins)
    sys.modules["__main__"], sys.argv = main, argv
    if not sys.flags.safe_path:
        sys.path[0] = os.path.dirname(os.path.realpath(file))
    return vars(main)


def _run_script(code: CodeType, namespace: dict[str, Any]) -> BaseException | None:
    """Returns whatever it raised."""
    try:
        exec(code, namespace)
    except BaseException as error:
        return error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)
    return None


def _take_output(arguments: list[str]) -> str | None:
    """Remove our own option from among the script's. It is ours only where it names a tape."""
    for at, word in enumerate(arguments):
        flag, joined, attached = word.partition("=")
        output = attached if joined else "".join(arguments[at + 1 : at + 2])
        if flag in ("-o", "--output") and _names_a_tape(output):
            del arguments[at : at + (1 if joined else 2)]
            return output
    return None


def _status_after(raised: BaseException | None) -> int:
    """Report what a script raised as Python does."""
    if isinstance(raised, SystemExit):
        if raised.code is None or isinstance(raised.code, int):
            return raised.code or 0
        print(raised.code, file=sys.stderr)
    elif raised is not None:
        sys.excepthook(type(raised), raised, raised.__traceback__)
    return INTERRUPTED if isinstance(raised, KeyboardInterrupt) else int(raised is not None)


def _export(options: argparse.Namespace) -> int:
    """Draw a saved tape, and list the files written."""
    _refuse_same(options.tape, options.output)
    with _warnings_as_lines():
        tape = load(options.tape, max_bytes=options.max_bytes).include_source(options.include_source)
        written = tape.export(
            options.output, step=options.step, depth=options.depth, quiz=options.quiz, explain=options.explain
        )
        _print("\n".join(written))
    return 0


def _diagnose(options: argparse.Namespace) -> int:
    """Say what is wrong with a saved tape's gradients. It exits with 1 for findings or a cut tape."""
    with _warnings_as_lines():
        tape = load(options.tape, max_bytes=options.max_bytes)
        findings = tape.diagnose(options.ignore)
    is_cut = recording_of(tape).is_cut
    if is_cut and not findings:
        _print("Recording stopped at max_ops, so the rest was not checked. Record with a larger --max-ops.")
    else:
        _print(repr(findings))
    return FINDINGS if findings or is_cut else 0


def _refuse_same(given: str, output: str) -> None:
    paths = [path for path in map(local_path, (given, output)) if path and path.exists()]
    if given == output or (len(paths) == 2 and paths[0].samefile(paths[1])):
        raise ValueError(f"Writing {output} would overwrite {given}. Choose another output.")


@contextmanager
def _warnings_as_lines() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        yield


def _print(text: str) -> None:
    """A console's encoding may lack some of the letters."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def _say(text: str) -> None:
    print("nbtensor:", *text.splitlines(), file=sys.stderr)
