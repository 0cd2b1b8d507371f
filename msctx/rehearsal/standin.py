"""A stand-in for CANN, so that MindSpore's Ascend plugin loads where CANN is not installed.

In a dry run MindSpore simulates the device itself, but the dynamic linker still wants every CANN
library and symbol. They are found by asking the linker, and given bodies that do nothing.
"""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from pathlib import Path

from msctx.diagnostics import SetupError
from msctx.system.files import cache_folder, replacing

# Named in no ELF header, because MindSpore opens them by hand.
_OPENED_LIBRARIES = ("libopapi.so", "libacl_op_compiler.so", "libacl_tdt_channel.so")
_OPENED_SYMBOLS = ("aclnnInit", "aclnnFinalize", "HcomSetGradFusionByIndex", "HcomSetGradFusionBySize")
_ACL_FUNCTION = re.compile(rb"\0(acl(?!nn)[a-z]*[A-Z]\w+)(?=\0)")

# MindSpore finds CANN's root by cutting a library's path after one of these names; which, depends on its release.
_HOME = Path("cann/latest")

_PRELUDE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct three_words { void *words[3]; };

/* A job that loaded this for real would train on zeros without a word. */
__attribute__((constructor)) static void refuse_real_jobs(void) {
  const char *level = getenv("MS_SIMULATION_LEVEL");
  if (level && *level) return;
  fputs("msctx: the CANN stand-in was loaded outside a dry run; take it off LD_LIBRARY_PATH\n", stderr);
  _exit(70);
}
"""

# The first pattern that matches a symbol gives its definition, under the C name @.
_DEFINITIONS = {
    # MindSpore moves real data with the bounds-checked functions.
    r"^mem(cpy|move)_s$": "int @(void *to, size_t room, void *from, size_t n) { memmove(to, from, n); return 0; }",
    r"^memset_s$": "int @(void *to, size_t room, int byte, size_t n) { memset(to, byte, n); return 0; }",
    r"^strcpy_s$": "int @(char *to, size_t room, char *from) { strcpy(to, from); return 0; }",
    # Virtual tables and type information are data.
    r"^_ZT[VIS]": "void *@[32];",
    # Singletons are used as if they began with an empty std::map, whose ends point at its header.
    r"Instance": "void *@(void) { static void *self[512] = {[3] = &self[1], [4] = &self[1]}; return self; }",
    # These objects are destroyed later, so their smart pointers must be null.
    r"^_ZN2ge8OperatorC[12]": "void *@(void *p) { return memset(p, 0, 24); }",
    # C returns a large struct as C++ returns this object: through memory, whose address aarch64 passes in x8.
    r"OperatorFactory14CreateOperator": "struct three_words @(void) { return (struct three_words){0}; }",
    r"^_ZN2ge(5Shape|6Tensor|10TensorDesc|12AscendString)C[12]": "void *@(void *p) { return memset(p, 0, 16); }",
    r"": "long @(void) { return 0; }",
}


def mindspore_libraries() -> Path:
    spec = find_spec("mindspore")
    if spec is None or spec.origin is None:
        raise SetupError("a rehearsal needs MindSpore: pip install mindspore 'numpy<2'")
    return Path(spec.origin).parent / "lib"


def has_real_cann(environ: Mapping[str, str]) -> bool:
    folders = [Path(folder) for folder in environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    return any((folder / "libascendcl.so").exists() and not (folder / "libinert.so").exists() for folder in folders)


def cann_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """What a dry run's process needs in its environment. Builds the stand-in on first use."""
    if has_real_cann(environ):
        return {}
    root = _built()
    paths = {"LD_LIBRARY_PATH": root / _HOME / "lib64", "PYTHONPATH": root / "python"}
    joined = {name: os.pathsep.join(filter(None, (str(path), environ.get(name)))) for name, path in paths.items()}
    return joined | {"ASCEND_HOME_PATH": str(root / _HOME), "ASCEND_OPP_PATH": str(root / _HOME / "opp")}


def _built() -> Path:
    libraries = mindspore_libraries()
    plugins = sorted([*libraries.glob("plugin/libmindspore*ascend*"), *libraries.glob("plugin/ascend/*.so")])
    if sys.platform != "linux" or not plugins:
        here = f"{platform.system()} {platform.machine()}"
        raise SetupError(f"this MindSpore ({here}) has no Ascend plugin; rehearse on Linux, or in a container")
    identity = repr([(str(plugin), plugin.stat().st_size) for plugin in plugins]) + Path(__file__).read_text()
    return cached_build("cann-standin", identity, lambda root: _build(root, libraries, plugins))


def cached_build(name: str, identity: str, build: Callable[[Path], None]) -> Path:
    """A folder in the cache that `build` has filled, once, however many processes ask for it."""
    root = cache_folder() / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    if root.exists():
        return root
    try:
        root.parent.mkdir(parents=True, exist_ok=True)
        with root.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not root.exists():
                with replacing(root) as draft:
                    build(draft)
    except OSError as error:
        raise SetupError(f"cannot write {root.parent}: {error.strerror}; set XDG_CACHE_HOME") from error
    return root


def compile_library(path: Path, source: str, *flags: str) -> None:
    compiler = os.environ.get("CC") or "cc"
    _require(compiler, "gcc")
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [compiler, "-shared", "-fPIC", "-w", "-o", str(path), "-xc", "-", *flags]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    if result.returncode:
        raise SetupError(f"{compiler} could not build {path.name}:\n{result.stderr[-2000:]}")


def _require(program: str, package: str) -> None:
    if not shutil.which(program):
        raise SetupError(f"a rehearsal needs `{program}`; install {package}")


def _build(root: Path, libraries: Path, plugins: list[Path]) -> None:
    _require("ldd", "libc-bin")
    missing_libraries, symbols = _unresolved(libraries, plugins)
    home = root / _HOME
    home.parent.mkdir(parents=True)
    home.symlink_to(".")  # so that both cuts lead to one folder
    lib64 = home / "lib64"
    for folder in (lib64, home / "opp", home / "opp_kernel", root / "python/hccl"):
        folder.mkdir(parents=True)
    (root / "python/hccl/__init__.py").touch()
    (root / "python/hccl/sys_version.py").write_text("__sys_version__ = '0.0'\n")

    definitions = map(_definition, sorted(symbols), range(len(symbols)))
    compile_library(lib64 / "libinert.so", _PRELUDE + "\n".join(definitions))
    for name in missing_libraries:
        compile_library(lib64 / name, "", f"-Wl,-soname,{name},-rpath,$ORIGIN,--no-as-needed", f"-L{lib64}", "-linert")


def _unresolved(libraries: Path, plugins: list[Path]) -> tuple[set[str], set[str]]:
    search_path = os.pathsep.join(str(libraries / folder) for folder in ("", "plugin", "plugin/ascend"))
    environ = os.environ | {"LD_LIBRARY_PATH": search_path, "LC_ALL": "C"}
    report = subprocess.run(
        ["ldd", "-r", *plugins], env=environ, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ).stdout
    symbols = {*_OPENED_SYMBOLS, *re.findall(r"undefined symbol: ([\w.$]+)", report)}
    symbols |= {name.decode() for plugin in plugins for name in _ACL_FUNCTION.findall(plugin.read_bytes())}
    from_cann = {symbol for symbol in symbols if not re.search(r"^_?Py|9mindspore", symbol)}
    return {*_OPENED_LIBRARIES, *re.findall(r"(\S+) => not found", report)}, from_cann


def _definition(symbol: str, number: int) -> str:
    body = next(body for pattern, body in _DEFINITIONS.items() if re.search(pattern, symbol))
    declaration = re.split(r" \{|;", body)[0]
    return f'extern {declaration} __asm__("{symbol}"); {body}'.replace("@", f"standin_{number}")
