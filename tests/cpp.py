"""Compiles C++ clients against Debian's omniORB, each once: the results are cached under build/."""

import fcntl
import hashlib
import subprocess
from pathlib import Path

from tests.harness import ROOT, require

OMG_IDL = "/usr/share/idl/omniORB"
OMNIIDL = "/usr/bin/omniidl"  # not the virtual environment's: the stubs must match the C++ library
ES_IDL = ROOT / "idl/ES.idl"
CACHE = ROOT / "build/cpp"
COMPILER = ["g++", "-std=c++17", "-O0", "-pthread", "-isystem", "/usr/include/COS"]
LIBRARIES = ["-lCOSDynamic4", "-lCOS4", "-lomniDynamic4", "-lomniORB4", "-lomnithread"]


def require_cpp():
    require("g++", OMNIIDL, f"{OMG_IDL}/COS", "/usr/include/omniORB4", "/usr/include/COS")


def program(*sources, idl=(ES_IDL,), flags=()):
    """The path of a program built from these sources.

    They may include "NAME.hh" for each NAME.idl, and headers that lie beside them. `flags` go to the
    compiler and the linker.
    """
    require_cpp()
    sources = [Path(source).resolve() for source in sources]
    headers = sorted({header for source in sources for header in source.parent.glob("*.h")})
    folders = [stubs(Path(file).resolve()) for file in idl]
    name = sources[0].stem

    def build(folder):
        includes = [f"-I{stub}" for stub in folders]
        objects = [file for stub in folders for file in stub.glob("*.o")]
        run_in(folder, *COMPILER, *includes, "-o", name, *sources, *objects, *flags, *LIBRARIES)

    return cached(name, [*sources, *headers], [*folders, *flags], build) / name


def stubs(idl):
    """The folder with one IDL file's header and object files, its Any operators among them."""

    def build(folder):
        run_in(folder, OMNIIDL, "-bcxx", "-Wba", f"-I{OMG_IDL}", f"-I{OMG_IDL}/COS", idl)
        run_in(folder, *COMPILER, "-w", "-c", *folder.glob("*.cc"))

    return cached(f"{idl.stem}-stubs", [idl], [], build)


def cached(name, files, words, build):
    digest = hashlib.sha256(repr([[file.read_bytes() for file in files], words, COMPILER]).encode())
    folder = CACHE / f"{name}-{digest.hexdigest()[:12]}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes may want the same program at once
        if not (folder / "built").exists():
            build(folder)
            (folder / "built").touch()
    return folder


def run_in(folder, *command):
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
