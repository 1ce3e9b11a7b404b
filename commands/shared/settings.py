"""Options and displays made from the table of settings."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import click

from eventservice.errors import UsageError
from eventservice.settings import FILE, FILES, NOT_NEEDED, SETTINGS, Setting
from eventservice_commands.shared.output import say
from eventservice_commands.shared.program import Decorator

_PREFIX = "set_"  # a setting's name may start with a digit


def _options(shown: Iterable[Setting]) -> Decorator:
    """An option for every setting. Those not `shown` are hidden, to be refused or ignored by name."""
    names = {setting.name for setting in shown}

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for name, setting in reversed((SETTINGS | NOT_NEEDED).items()):
            default = f"; default {setting.default}" if setting.default != "" else ""
            restart = " Needs a restart." if setting.needs_restart else ""
            function = click.option(
                f"-{name}", _PREFIX + name, metavar=setting.unit.upper() or "VALUE", hidden=name not in names,
                help=f"{setting.help}{restart} [{setting.kind.accepts}{default}]",
            )(function)  # fmt: skip
        return function

    return decorate


service_options = _options(SETTINGS.values())
channel_options = _options(setting for setting in SETTINGS.values() if setting.per_channel)

# Fixed when a channel is made, and easily taken for settings.
CHANNEL_FLAGS = dict.fromkeys(
    ("-ptp", "-persist", "-tran", "-ots", "-autodiscon", "-m"), "is an option of esmkchnl"
)


def typed_settings(options: Mapping[str, str | None]) -> dict[str, str]:
    texts = {name.removeprefix(_PREFIX): text for name, text in options.items() if text is not None}
    for name, text in texts.items():  # the service has another working folder
        if name in SETTINGS and SETTINGS[name].kind in (FILE, FILES):
            files = text.split(",") if SETTINGS[name].kind is FILES else [text]
            texts[name] = ",".join(os.path.abspath(each) if os.path.isfile(each) else each for each in files)
    return texts


def choose_action(actions: Mapping[str, object], texts: Mapping[str, str]) -> str:
    """The one action that was asked for. Settings go with -s alone."""
    chosen = [name for name, given in actions.items() if given]
    if texts and chosen != ["-s"]:
        raise UsageError(f"-{next(iter(texts))} goes with -s, and with none of the other actions")
    if len(chosen) != 1:
        raise UsageError(f"give exactly one of {', '.join(actions)}; --help explains them")
    if chosen == ["-s"] and not texts:
        raise UsageError("-s needs a setting, such as -wtime 5; --help lists them")
    return chosen[0]


def report_set(texts: Mapping[str, str], where: str) -> None:
    if changed := [f"-{name} {text.strip() or repr('')}" for name, text in texts.items() if name in SETTINGS]:
        say(f"Set {' '.join(changed)} for {where}.")
    report_not_needed(texts)


def report_not_needed(names: Iterable[str]) -> None:
    if ignored := [f"-{name}" for name in names if name in NOT_NEEDED]:
        say(f"{', '.join(ignored)}: accepted but not needed; the service works that way by itself.")


def print_settings(settings: Mapping[str, Mapping[str, Any]], *, with_sources: bool) -> None:
    for name, entry in settings.items():
        setting = SETTINGS[name]
        label = f"{setting.label} ({setting.unit})" if setting.unit else setting.label
        line = f"  {label:<32}:{entry['value']}"
        say(f"{line:<48} (-{name}, from {entry['source']})" if with_sources else line)
