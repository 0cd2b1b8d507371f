import atexit
import gc
import io
import sys


def run() -> None:
    gc.set_threshold(200_000)  # `check` is mostly imports, which leave no garbage to look for
    atexit.register(gc.freeze)  # nor is it worth looking at the exit, where that costs a tenth of its time
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a character that the terminal's encoding lacks must not stop us
            stream.reconfigure(errors="backslashreplace")
    from msctx.cli import main

    main(prog_name="msctx")


if __name__ == "__main__":
    run()
