import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_demo_plays_the_two_stories_and_the_crash(sandbox):
    output, errors = sandbox.run(sys.executable, EXAMPLES / "demo.py")
    assert errors == ""
    for outcome in ("raises COMM_FAILURE c5", "local_commit succeeds", "all 500 committed events arrived"):
        assert any("checked" in line and outcome in line for line in output.splitlines()), outcome


def test_the_demo_fails_when_an_outcome_is_wrong(sandbox):
    script = """
import demo

begin_and_push = demo.Story.begin_and_push

def commit_too_early(story, supplier, *texts):
    begin_and_push(story, supplier, *texts)
    story.util.local_commit(supplier)

demo.Story.begin_and_push = commit_too_early
demo.main()
"""
    _, errors = sandbox.run(
        sys.executable, "-c", f"import sys; sys.path.append({str(EXAMPLES)!r}){script}", status=1
    )
    assert errors == "The demo failed: it is not true that the uncommitted event is invisible\n"
