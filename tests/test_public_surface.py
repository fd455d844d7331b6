"""Every call and command line that worked in the last release is still accepted."""

import json

import pytest
from surface import STORED, parameters, surface


def breaks(old, new):
    """The parameters that were lost, moved or changed, and new ones that are required."""

    def positional(taken):
        return [p for p in taken if p.startswith(("positional", "var_positional"))]

    def kept(parameter, among):
        return any(parameter in (p, p.partition("=")[0]) for p in among)  # it may gain a default

    now = positional(new)
    moved = [p for i, p in enumerate(positional(old)) if not kept(p, now[i : i + 1])]
    lost = [p for p in old if p not in moved and not kept(p, new)]
    required = [p for p in new if p not in old and "=" not in p and not p.startswith("var_")]
    return [*moved, *lost, *required]


def test_no_public_name_parameter_or_flag_is_lost():
    released, today = json.loads(STORED.read_text(encoding="utf-8")), surface()
    assert not [name for name in released if name not in today]
    changes = {name: breaks(old, today[name]) for name, old in released.items()}
    assert not {name: broken for name, broken in changes.items() if broken}


@pytest.mark.parametrize(
    ("changed", "harmless"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2: 0, True),
        (lambda a=0, b=1, *, c=2, **more: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, d=0, b=1, *, c=2: 0, False),
        (lambda a, b=3, *, c=2: 0, False),
        (lambda a, b, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=1, *, c=2, d: 0, False),
    ],
)
def test_only_an_optional_addition_is_harmless(changed, harmless):
    assert (not breaks(parameters(lambda a, b=1, *, c=2: 0), parameters(changed))) == harmless
