"""Fuzz ckpt's parsers by hand, with atheris: `python -m tests.fuzz [PARSER ...] [-libfuzzer_flag]`.

An input's first byte picks a parser, and the rest is put under valid checksums where that parser
meets it. A failing input is saved as `crash-...` in the working folder; give that file as an
argument to run it again, then make it a test in tests/robustness/test_parsers.py. Each run goes on
from the inputs that the last one left in `ckpt-fuzz`, in the temporary folder.
"""

import resource
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ckpt"]):
    from tests.robustness.parsers import PARSERS, exercise

    # The readers load on first use, which has to be now for them to be instrumented.
    for sound, place in PARSERS.values():
        with tempfile.TemporaryDirectory() as folder:
            exercise(place(Path(folder), sound))

DEFAULT_FLAGS = ["-max_total_time=90", "-timeout=10", "-max_len=1024"]
MEMORY_BYTES = 4 << 30


def main(scratch, arguments):
    names = [name for name in arguments if name in PARSERS]
    chosen = [PARSERS[name] for name in names or PARSERS]
    others = [argument for argument in arguments if argument not in PARSERS]

    def attempt(data):
        if data:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                exercise(chosen[data[0] % len(chosen)].place(Path(folder), data[1:]))

    (corpus := scratch / "-".join(["corpus", *names])).mkdir(parents=True, exist_ok=True)
    for number, parser in enumerate(chosen):
        (corpus / str(number)).write_bytes(bytes([number]) + parser.sound)
    if all(argument.startswith("-") for argument in others):
        others.append(str(corpus))
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    atheris.Setup([sys.argv[0], *DEFAULT_FLAGS, *others], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    main(Path(tempfile.gettempdir(), "ckpt-fuzz"), sys.argv[1:])
