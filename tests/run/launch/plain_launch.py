"""`msctx`, with a starter of plain processes where it would run msrun. With msrun's flags, it is that starter."""

import os
import subprocess
import sys


def start_ranks(words):
    flags = dict(word[2:].split("=", 1) for word in words[: words.index("python")])
    count = int(flags["local_worker_num"])
    first = count * int(flags["node_rank"])
    for rank in range(first, first + int(os.environ.get("PLAIN_RANKS", count))):
        with open(os.environ.get("PLAIN_LOG", f"{flags['log_dir']}/worker_{rank}.log"), "w") as log:
            environ = os.environ | {"RANK_ID": str(rank), "MS_ROLE": "MS_WORKER"}
            subprocess.Popen(
                words[words.index("python") :], env=environ, stdout=log, stderr=log, start_new_session=True
            )


if sys.argv[1].startswith("--worker_num"):
    start_ranks(sys.argv[1:])
else:
    from msctx.__main__ import run
    from msctx.run.launch import msrun

    msrun.msrun_program = lambda: [sys.executable, __file__]
    run()
