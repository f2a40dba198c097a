"""The process: `neo-train`, or `python -m neo_train`, the form that torchrun, deepspeed and srun launch."""

import atexit
import os
import sys
from contextlib import suppress


def main() -> None:
    """Run a command, and exit once every other exit handler has run, without Python's teardown.

    The teardown kills threads that ask for the interpreter, and that aborts the process if one is inside torch, as
    gloo's and the loader's may be while they free their last tensors. It also takes half a second.
    """
    code = None

    @atexit.register  # the first to be registered runs last
    def leave() -> None:
        if code is not None:  # after a crash or a usage error, Python alone knows the code
            with suppress(BrokenPipeError):
                for stream in filter(None, (sys.stdout, sys.stderr)):
                    stream.flush()
            os._exit(code)

    import neo_train.cli

    code = neo_train.cli.main()
    sys.exit(code)


if __name__ == "__main__":
    main()
