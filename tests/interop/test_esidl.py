"""The stubs that esidl writes. Java's are built and run by test_java.py."""

import subprocess

from tests import cpp


def test_cxx_stubs_compile_with_the_services_own_omniidl_first_on_the_path(stopped, tmp_path):
    cpp.require_cpp()
    stopped.run("esidl", "--cxx", tmp_path / "stubs")
    subprocess.run([*cpp.COMPILER, "-w", "-fsyntax-only", tmp_path / "stubs/ESSK.cc"], check=True)


def test_what_is_missing_is_named(stopped, tmp_path):
    cpp.require_cpp()
    no_idl = stopped.run("esidl", "--java", tmp_path, "--omg-idl", tmp_path, status=1)
    assert "install omniorb-idl" in no_idl.stderr
    for option, cure in [("--java", "set JAVA_HOME to a JDK 8"), ("--cxx", "install the package omniidl")]:
        bare = {**stopped.env, "PATH": str(tmp_path), "JAVA_HOME": str(tmp_path)}
        assert cure in stopped.run("esidl", option, tmp_path, env=bare, status=1).stderr
