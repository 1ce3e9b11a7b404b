"""Say where the installed IDL is, or build a client's stubs from it."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from importlib.resources import files
from pathlib import Path

import click

from eventservice.errors import CommandError
from eventservice.home import Home
from eventservice_commands.shared.output import print_json, say
from eventservice_commands.shared.program import command, json_option

IDL_FOLDER = Path(str(files("eventservice.idl")))
OMG_MODULES = (
    "CosEventComm",
    "CosEventChannelAdmin",
    "CosNotification",
    "CosNotifyComm",
    "CosNotifyFilter",
    "CosNotifyChannelAdmin",
)
FOLDER = click.Path(file_okay=False, path_type=Path)


@command(example="esidl --cxx stubs")
@click.option("--folder", is_flag=True, help="Print the folder, which also holds omniEvents.idl.")
@click.option("--cxx", type=FOLDER, metavar="DIR", help="Write C++ stubs to DIR, with omniORB's omniidl.")
@click.option("--java", type=FOLDER, metavar="DIR", help="Write Java stubs to DIR, with JDK 8's idlj.")
@click.option(
    "--omg-idl",
    type=FOLDER,
    metavar="DIR",
    default="/usr/share/idl/omniORB/COS",
    show_default=True,
    help="The folder that holds CosNotification.idl.",
)
@json_option
def main(home: Home, folder: bool, cxx: Path | None, java: Path | None, omg_idl: Path, as_json: bool) -> None:
    """Print the path of ES.idl, or build a client's stubs from it."""
    if (cxx or java) and not all((omg_idl / f"{module}.idl").exists() for module in OMG_MODULES):
        raise CommandError(f"the OMG's IDL is not in {omg_idl}; install omniorb-idl, or pass --omg-idl")
    if cxx:
        write_cxx_stubs(cxx, omg_idl)
    if java:
        write_java_stubs(java, omg_idl)
    if as_json:
        print_json({"folder": str(IDL_FOLDER), "files": sorted(map(str, IDL_FOLDER.glob("*.idl")))})
    elif not (cxx or java):
        say(str(IDL_FOLDER if folder else IDL_FOLDER / "ES.idl"))


def write_cxx_stubs(target: Path, omg_idl: Path) -> None:
    # The omniidl that came with the service is for another omniORB version than the system's C++ library.
    ours = Path(sysconfig.get_path("scripts")).resolve()
    path = os.pathsep.join(each for each in os.get_exec_path() if Path(each).resolve() != ours)
    omniidl = shutil.which("omniidl", path=path)
    if not omniidl:
        raise CommandError("omniORB's omniidl is not on the PATH; install the package omniidl")
    compile_idl(target, [omniidl, "-bcxx", "-Wba", f"-C{target}", f"-I{omg_idl}", f"-I{omg_idl.parent}"])


def write_java_stubs(target: Path, omg_idl: Path) -> None:
    """The JDK has no classes for the OMG's modules, so their stubs are written too, under org.omg."""
    idlj = shutil.which(f"{os.environ.get('JAVA_HOME', '')}/bin/idlj") or shutil.which("idlj")
    if not idlj:
        raise CommandError("idlj is not on the PATH; set JAVA_HOME to a JDK 8, the last that has an ORB")
    with tempfile.TemporaryDirectory() as copies:
        words = [idlj, "-fall", "-emitAll", "-td", str(target), "-i", copies]
        for module in OMG_MODULES:
            # idlj knows neither omniORB's pragma nor the escaped form of a name.
            lines = (omg_idl / f"{module}.idl").read_bytes().splitlines(keepends=True)
            text = b"".join(line for line in lines if not line.startswith(b"#pragma hh"))
            Path(copies, f"{module}.idl").write_bytes(text.replace(b" _EventType", b" EventType"))
            words += ["-pkgPrefix", module, "org.omg"]
        compile_idl(target, words, errors_exit_zero=True)


def compile_idl(target: Path, words: list[str], errors_exit_zero: bool = False) -> None:
    try:
        target.mkdir(parents=True, exist_ok=True)
        result = subprocess.run([*words, IDL_FOLDER / "ES.idl"], capture_output=True, text=True)
    except OSError as error:
        raise CommandError(f"cannot write stubs to {target}: {error.strerror}: {error.filename}") from None
    if result.returncode or (errors_exit_zero and "(line " in result.stderr):
        raise CommandError(f"{words[0]} failed: {' '.join(result.stderr.split())[:500]}")
