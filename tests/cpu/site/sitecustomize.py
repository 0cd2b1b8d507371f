"""With this folder on PYTHONPATH, the ranks of a launch compute MindFormers' models on the CPU."""

import os
import sys

if any(word.endswith("rank_script.py") for word in sys.orig_argv):
    from msctx.system.imports import after_import

    def install(_):
        from tests.cpu import operators

        operators.install()

    os.environ["MS_JIT"] = "0"  # a compiled function would not call the replacements
    after_import("mindspore", install)
