"""docs/how-to/from-interstage.md against the tables that it describes."""

import re

from eventservice.settings import NOT_NEEDED
from eventservice.stubs import ES__POA
from eventservice_commands.esmkchnl import UNIMPLEMENTED
from tests.harness import ROOT

PAGE = (ROOT / "docs/how-to/from-interstage.md").read_text()


def test_it_lists_each_call():
    ours = {"local_prepare", "commit_prepared", "rollback_prepared", "prepared_ids"}
    ours |= {"last_details", "last_timed_details"}
    assert set(re.findall(r"ES_ChannelUtil_(\w+)", PAGE)) == set(ES__POA.ChannelUtil._omni_op_d) - ours


def test_it_lists_each_option_that_is_refused_or_not_needed():
    assert {*UNIMPLEMENTED, *(f"-{name}" for name in NOT_NEEDED)} <= set(re.findall(r"`(-\w+)[` ]", PAGE))


def test_a_value_that_asks_for_what_is_done_anyway_is_accepted(service):
    for line in (
        "essetcnf -s -wtime 7 -oneway no -type mixed -chksend yes -ptpstop yes -blockade no -gtrnmax 256",
        f"esmkchnl -g g -c c -type mixed -pnum 1 -l UTF8 -host 127.0.0.1 -port {service.port} -edmax 9",
        *(f"essetcnfchnl -s -g g -oneway NO -type {model}" for model in ("none", "push", "pull")),
        "esstopchnl -g g -c c -o off",
    ):
        service.run(*line.split())
    settings = service.admin("settings", group="g", channel="c")
    assert (settings["wtime"]["value"], settings["edmax"]["value"]) == (7, 9)
    assert service.ledger()["state"] == "stopped"
    assert service.run("essetcnf", "-mcd").stdout == service.run("essetcnf", "-d").stdout


def test_a_value_that_asks_for_something_else_fails_the_line_and_says_why(stopped):
    stopped.make()
    before = stopped.admin("export_configuration"), stopped.ledger()["state"]
    for line, reason in (
        ("essetcnf -s -wtime 7 -oneway yes", "waits for its reply"),
        ("essetcnf -s -type mixd", "none, push, pull, mixed"),
        ("essetcnfchnl -s -g g -ptpstop no", "never waits"),
        ("esstopchnl -g g -o on", "eschgblock"),
        ("esmkchnl -g g -c d -pnum 2", "one process"),
        ("esmkchnl -g g -c d -l SJIS", "-codeset"),
        ("esmkchnl -g g -c d -port 1", "whole service"),
    ):
        assert reason in stopped.run(*line.split(), status=2).stderr
    assert (stopped.admin("export_configuration"), stopped.ledger()["state"]) == before
