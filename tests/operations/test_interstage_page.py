"""docs/how-to/from-interstage.md against the tables that it describes."""

import re

from eventservice.core.settings import NOT_NEEDED
from eventservice.stubs import ES__POA
from eventservice_commands.esmkchnl import UNIMPLEMENTED
from tests.harness import ROOT

PAGE = (ROOT / "docs/how-to/from-interstage.md").read_text()


def test_it_lists_each_call():
    assert set(re.findall(r"ES_ChannelUtil_(\w+)", PAGE)) == set(ES__POA.ChannelUtil._omni_op_d)


def test_it_lists_each_option_that_is_refused_or_not_needed():
    assert {*UNIMPLEMENTED, *(f"-{name}" for name in NOT_NEEDED)} <= set(re.findall(r"`(-\w+)`", PAGE))
