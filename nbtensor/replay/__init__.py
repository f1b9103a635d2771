"""Runs recorded ops again, on copies. No other layer calls a recorded function. Start at `interpreter.py`.

1. `Program` puts a recording's ops, backward passes, branches and uses of `.grad` in order.
2. `Interpreter` runs them on new tensors (`ReplayTensors`), with changed numbers for some values.
3. It tells a `ReplayObserver` of each op, pass and value. `ValueReader` reads one value. `ReplayRecorder`
   records the whole run, from which `result.py` builds a recording like the original.

`Scenario` drives these for `what_if`. Its first replay changes nothing, to learn what cannot be reproduced
(`validation.py`). `gaps/` refuses a change that reaches something which the program did off the tape.
`Rerun` drives them for questions that change nothing, and so need neither.
"""
