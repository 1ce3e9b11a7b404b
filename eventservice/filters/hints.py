"""Why an expression has matched no event, where the reason is a name that none of them has."""

from eventservice.filters.closures import CURRENT_TIME, Word
from eventservice.filters.operators import UNDEFINED
from eventservice.filters.parser import names_in
from eventservice.filters.paths import FilterInput, Path
from eventservice.values import Enumerator

MAX_NAMES = 20  # each costs a look-up in every event


class UnknownNames:
    def __init__(self, expression: str) -> None:
        names = list(names_in(expression).items())[:MAX_NAMES]
        paths = {text: Path(each.name) if isinstance(each, Word) else each for text, each in names}
        self._paths = {text: path for text, path in paths.items() if path.variable != CURRENT_TIME}
        self._words = {text for text, each in names if isinstance(each, Word)}
        self._unknown = dict(self._paths)
        self._events = 0

    def look_in(self, event: FilterInput) -> None:
        self._events += 1
        for text, path in self._paths.items() if self._unknown else ():
            if (value := event.find(path)) is not UNDEFINED:
                self._unknown.pop(text, None)
            if isinstance(value, list) and value:
                value = value[0]
            if isinstance(value, Enumerator):  # a bare word may be one of its enum's names
                for name in self._words.intersection(value.members):
                    self._unknown.pop(name, None)

    def hint(self) -> str | None:
        if not (self._events and self._unknown):
            return None
        if members := [text for text in self._unknown if text not in self._words]:
            return f"no event that was searched has {' or '.join(members)}; check its spelling and case"
        word = next(iter(self._unknown))
        return (
            f"no event that was searched has a member or enumerator {word}; as text, it is written '{word}'"
        )
