"""Says what would break a program that was written against a release."""

import re

_COMMA_OUTSIDE_BRACKETS = re.compile(r", (?![^(\[]*[)\]])")


def broken_signatures(released, current):
    """Allows new names, new arguments with defaults, and op arguments that now also take None."""
    return [
        f"{name}{was} is now {current.get(name, 'gone')}"
        for name, was in released.items()
        if name not in current or (was and not _accepts_every_call(was, current[name]))
    ]


def _accepts_every_call(was, now):
    old_positional, old_keywords, old_returns = _parts(was)
    positional, keywords, returns = _parts(now)
    kept = positional[: len(old_positional)]
    added = positional[len(old_positional) :]
    for keyword in keywords:
        (kept if any(_same(old, keyword) for old in old_keywords) else added).append(keyword)
    return (
        bool(now)
        and returns == old_returns
        and len(positional) >= len(old_positional)
        and len(kept) == len(old_positional + old_keywords)
        and all(map(_same, old_positional + old_keywords, kept))
        and all("=" in argument for argument in added)
    )


def _parts(signature):
    arguments, _, returns = signature.partition(" -> ")
    positional, _, keywords = arguments[1:-1].partition("*, ")
    split = _COMMA_OUTSIDE_BRACKETS.split
    return [*filter(None, split(positional))], [*filter(None, split(keywords))], returns


def _same(old, new):
    return new in (old, old.replace(" ", "? ", 1))


def broken_flags(released, current):
    """Allows new commands, new flags that are not required, and new choices."""
    commands = {_command(name) for name in released}
    changed = [
        f"{name} was {was}, and is now {current.get(name, 'gone')}"
        for name, was in released.items()
        if name not in current or not _parses_alike(was, current[name])
    ]
    return changed + [
        f"{name} is new and required"
        for name, flag in current.items()
        if name not in released and flag["required"] and _command(name) in commands
    ]


def _command(flag_name):
    return flag_name.rpartition(" ")[0]


def _parses_alike(was, now):
    if was["choices"] and now["choices"] and set(was["choices"]) <= set(now["choices"]):
        now = now | {"choices": was["choices"]}
    return now == was


def broken_fields(released, current, varying=(), path="$"):
    """Allows new fields in JSON. Under a name in `varying`, a value need only keep its type."""
    if type(released) is type(current):
        if isinstance(released, list) and len(released) == len(current):
            released, current = dict(enumerate(released)), dict(enumerate(current))
        if isinstance(released, dict):
            return [f"{path}.{name} is gone" for name in released if name not in current] + [
                problem
                for name, value in released.items()
                if name in current
                for problem in broken_fields(value, current[name], varying, f"{path}.{name}")
            ]
        if released == current or set(path.split(".")) & set(varying):
            return []
    return [f"{path} was {released!r}, and is now {current!r}"]
