"""Coverage-guided fuzzing of both settings parsers. It needs `pip install atheris`.

    python tests/fuzz_settings.py CORPUS_FOLDER -max_total_time=600 -timeout=5

Any exception but `InputError` is a failure, and so is code that a file gets to run.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["qubicml", "tomllib"]):
    from qubicml import InputError, read_settings

SCRATCH = tempfile.TemporaryDirectory()
FORBIDDEN = ("exec", "os.system", "os.exec", "subprocess.Popen")


def forbid(event, arguments):
    # A module that a library imports late has a file.
    if event in FORBIDDEN and not getattr(arguments[0], "co_filename", "").endswith(".py"):
        raise SystemExit(f"a settings file caused {event}")


def read(data):
    for name in "settings.dict", "settings.toml":
        path = Path(SCRATCH.name, name)
        path.write_bytes(data)
        try:
            read_settings(path)
        except InputError as error:
            if isinstance(error.__cause__, AttributeError | KeyError | TypeError | IndexError):
                raise  # a bug, though it was reported in one line


if __name__ == "__main__":
    atheris.Setup(sys.argv, read)
    sys.addaudithook(forbid)
    atheris.Fuzz()
