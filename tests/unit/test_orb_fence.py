"""What reaches into the ORB is in eventservice/orb/, fits the ORB, and is listed in the manual."""

import ast
import json
import re
import subprocess
import sys

import pytest

from eventservice.orb import faults, requests, stream
from tests.harness import ROOT

FENCED = ROOT / "eventservice/orb"
PRIVATE_NAME = re.compile(
    r"_omnipy|_omni_\w+|_obj|_d_\w+|_Z[A-Z]\w+|_parent_id|tcInternal|WorkerThread|omniORB\.interceptors"
    r"|in_dll|from_address|mprotect|register_error|unraisablehook|setLogFunction"
    r"|registerConnectionInfoFn|install\w+ExceptionHandler"
)
OFFSETS = [
    (module.__name__, name)
    for module in (faults, requests, stream)
    for name in vars(module)
    if name.endswith("_AT")
]


def names_in(node):
    match node:
        case ast.Attribute(value=ast.Name(id=owner), attr=name):
            return [name, f"{owner}.{name}"]
        case ast.Attribute(attr=name) | ast.Name(id=name) | ast.Constant(value=str(name)):
            return [name]
        case ast.Import(names=names):
            return [each.name for each in names]
        case ast.ImportFrom(module=module, names=names):
            return [module or "", *(name for each in names for name in (each.name, f"{module}.{each.name}"))]
    return []


def intrusions(source):
    nodes = ast.walk(ast.parse(source))
    return sorted({name for node in nodes for name in names_in(node) if PRIVATE_NAME.fullmatch(name)})


def test_no_other_package_reaches_into_the_orb():
    files = [*(ROOT / "eventservice").rglob("*.py"), *(ROOT / "commands").rglob("*.py")]
    ours = [file for file in files if file.parent != FENCED and not file.name.endswith("_idl.py")]
    assert {str(file): found for file in ours if (found := intrusions(file.read_text()))} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from _omnipy import cdrMarshal",
        "from omniORB import interceptors",
        "reference._obj.invoke()",
        "getattr(skeleton, '_omni_op_d')",
        "c_int.from_address(request + 8)",
        "codecs.register_error('strict', handler)",
    ],
)
def test_the_fence_notices(line):
    assert intrusions(line)


def test_the_manual_lists_every_module_and_offset():
    page = (ROOT / "docs/internals/orb.md").read_text()
    names = [*(file.name for file in FENCED.glob("[a-z]*.py")), *(name for _, name in OFFSETS)]
    assert [name for name in names if f"`{name}`" not in page] == []


def run(script, *arguments, **options):
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=100, **options
    )


# ---- The check at start ----

SHIFT_EACH_OFFSET = """
import json, os, sys
from eventservice.errors import CommandError
from eventservice.orb import check

check.require_fit()
check.SECONDS = 2
for module, name in json.loads(sys.argv[1]):
    if not os.fork():
        vars(sys.modules[module])[name] += 16
        try:
            check.require_fit()
        except CommandError:
            os.write(1, f"{name}\\n".encode())
        os._exit(0)
"""


def test_each_wrong_offset_is_found():
    result = run(SHIFT_EACH_OFFSET, json.dumps(OFFSETS))
    assert sorted(result.stdout.split()) == sorted(name for _, name in OFFSETS), result.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("requests.REQUEST_ID_AT -= 8", "the offsets in its requests: a request's id is"),
        ("requests.STRAND_AT += 8", "the offsets in its requests: it crashed"),
        ("library.address_of('_ZN4omni4goneE')", "its symbols: it lacks _ZN4omni4goneE"),
        ("faults.NO_THREAD = b'Reworded.'", "its symbols: it never logs 'Reworded.'"),
    ],
)
def test_the_service_refuses_an_orb_that_does_not_fit(stopped, change, message):
    script = f"from eventservice.orb import faults, library, requests; {change}\n"
    result = run(
        f"{script}from eventservice_commands.esstart import main; main()", "--foreground", env=stopped.env
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert f"failed the check of {message}" in line and "install the version of jeteve-omniorb" in line


# ---- The client library ----

IMPORT_THE_LIBRARY = """
import atexit, codecs, ctypes, gc, json, os, signal, sys, threading
import _omnipy, omniORB

def state():
    tables = ("20unmarshalPyObjectFns", "18marshalPyObjectFns", "15validateTypeFns", "15copyArgumentFns")
    library = ctypes.CDLL(_omnipy.__file__)
    return {
        "path": sys.path[:],
        "types": sorted(omniORB.typeMapping),
        "ORB": (omniORB.orb, _omnipy.need_ORB_init(), omniORB.traceLevel()),
        "tables": [(ctypes.c_size_t * 34).in_dll(library, f"_ZN6omniPy{name}E")[:] for name in tables],
        "operations": repr([cls._omni_op_d for cls in skeletons]),
        "hooks": (codecs.lookup_error("strict"), sys.unraisablehook, sys.excepthook, threading.excepthook),
        "signals": list(map(signal.getsignal, signal.valid_signals())),
        "threads": os.listdir("/proc/self/task"),
        "environment": dict(os.environ),
        "limits": (sys.getrecursionlimit(), sys.getswitchinterval(), gc.get_threshold()),
    }

omg = os.path.join(os.path.dirname(omniORB.__file__), "COS")
sys.path.append(omg)
import CosEventComm__POA
sys.path.remove(omg)
skeletons = [CosEventComm__POA.PushConsumer, CosEventComm__POA.PullSupplier]

before = state()
import eventservice.client
after = state()
assert after["path"] == [*before["path"], omg]
added = {*after["types"]} - {*before["types"]}
modules = {name.split(":")[1].removeprefix("omg.org/").split("/")[0] for name in added}
print(json.dumps([[name for name in before if before[name] != after[name]], sorted(modules)]))
"""


def test_importing_the_library_changes_only_what_the_manual_says():
    result = run(IMPORT_THE_LIBRARY)
    changed, modules = json.loads(result.stdout or pytest.fail(result.stderr))
    assert changed == ["path", "types"]
    page = (ROOT / "docs/internals/orb.md").read_text()
    assert [name for name in modules if f"`{name}`" not in page] == []
