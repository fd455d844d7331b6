"""Check each name, method, keyword and flag that docs/api.md and docs/cli.md show."""

import argparse
import ast
import inspect
import re
import textwrap
import typing
from contextlib import suppress
from functools import reduce

import workbench

# Words in code font that name nothing in the package. Any other such word must.
PLAIN_WORDS = {"prose", "code", "chat", "languages", "with", "table"}
FILE_ENDINGS = {".csv", ".gguf", ".pdf", ".png", ".svg", ".wbk"}
_SPAN = re.compile(r"`([^`]+)`")
_NAME_OR_CALL = re.compile(r"(?:\w+ = )?(\.?[A-Za-z_][\w.]*)(?:\((.*)\))?")
_KEYWORD = re.compile(r"(\w+)( = |=)[^(]*")


class Lost(Exception):
    """The docs show something that the package lacks."""


def gathered(module):
    """Return the classes and functions that a public module offers."""
    found = (name for name, value in vars(module).items() if callable(value))
    return getattr(module, "__all__", None) or sorted(found)


def api_faults(page):
    """Return a line for each span of code on the page that the package does not match.

    A heading names the modules of its section. A row's first cell with code is looked up in those,
    and the rest also in what that cell names and returns. `study.x` is `Study.x`.
    """
    faults = []
    page = re.sub(r"(?ms)^```.*?^```", "", page)
    for heading, body in re.findall(r"(?ms)^## (.*?)$(.*?)(?=^## |\Z)", page):
        named = [getattr(workbench, word, None) for word in re.findall(r"\w+", heading)]
        modules = [*filter(None, named), workbench]
        rows = [row.split("|", 2)[1:] for row in re.findall(r"(?m)^\|.*", body)]
        listed = []
        for first, rest in rows:
            first, rest, subjects = (first, rest, []) if "`" in first else (rest, "", [])
            for span in _SPAN.findall(first):
                faults += _faults(heading, span, modules, subjects)
            listed += subjects
            for span in _SPAN.findall(rest):
                if span in _parameters(subjects):
                    continue
                faults += _faults(heading, span, modules + _scopes(subjects), subjects)
        for span in _SPAN.findall(re.sub(r"(?m)^\|.*", "", body)):
            if not named[0] and not span.startswith("workbench."):
                continue  # a section about no module, such as the conventions
            scopes = modules + list(filter(inspect.ismodule, listed))
            # Outside a table, a member or keyword is promised of all that the section lists.
            for each in listed if re.fullmatch(r"\..*|\w+=", span) else [None]:
                faults += _faults(heading, span, scopes + _scopes([each]), [each])
    return list(dict.fromkeys(faults))


def _faults(heading, span, scopes, subjects):
    """Check one span, and add what it names to the `subjects` of its row."""
    try:
        if span in PLAIN_WORDS | FILE_ENDINGS:
            return []
        if call := _NAME_OR_CALL.fullmatch(re.sub(r" = (True|False)$", "", span)):
            name, arguments = call.groups()
            found = _find(name, scopes)
            subjects += found
            if arguments:
                _check_call(found[-1], arguments)
        elif (keyword := _KEYWORD.fullmatch(span)) and keyword[1] not in _parameters(subjects):
            raise Lost("no such keyword")
    except Lost as error:
        return [f"{heading}: `{span}`: {error}"]
    return []


def _scopes(subjects):
    """Return the modules and classes among the subjects, and the classes that they return."""
    found = []
    for subject in subjects:
        if inspect.isfunction(subject):
            subject = inspect.signature(subject).return_annotation
            subject = typing.get_origin(subject) or subject
        if inspect.ismodule(subject) or inspect.isclass(subject):
            found.append(subject)
    return found


def _parameters(subjects):
    return {name for each in filter(callable, subjects) for name in _signature(each).parameters}


def _find(name, scopes):
    """Return each object along a dotted name."""
    if name == "model":  # the docs' word for a graph, which is called through its `forward`
        name = "Step35.forward"
    head, *rest = name.removeprefix("workbench.").lstrip(".").split(".")
    if name.startswith("."):
        scopes = list(filter(inspect.isclass, scopes))
    for start in [head, head.title()] if rest else [head]:
        for scope in scopes:
            with suppress(AttributeError):
                path = [start, *rest]
                return [reduce(_member, path[: n + 1], scope) for n in range(len(path))]
    raise Lost("no such name")


def _member(owner, name):
    """Like `getattr`, but also find what a class's instances get: fields and `self.name`."""
    if hasattr(owner, name) or not inspect.isclass(owner):
        return getattr(owner, name)
    for base in (base for base in owner.__mro__ if base.__module__.startswith("workbench")):
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base))))
        stored = {ast.unparse(n) for n in nodes if isinstance(getattr(n, "ctx", 0), ast.Store)}
        if f"self.{name}" in stored or name in inspect.get_annotations(base):
            return None
    raise AttributeError(name)


def _signature(function):
    try:
        signature = inspect.signature(function)
    except ValueError:  # an exception's class
        return inspect.Signature()
    return signature.replace(
        parameters=[p for p in signature.parameters.values() if p.name != "self"]
    )


def _check_call(function, arguments):
    """The arguments must bind, and a positional one that has a name must keep it."""
    if not callable(function):
        raise Lost("cannot be called")
    whole = re.sub(r"=(?=,|$)", "=0", arguments.removesuffix(", ..."))
    call, signature = ast.parse(f"f({whole})", mode="eval").body, _signature(function)
    keywords = dict.fromkeys(keyword.arg for keyword in call.keywords if keyword.arg)
    try:
        bound = signature.bind(*call.args, **keywords).arguments
    except TypeError as error:
        raise Lost(str(error)) from None
    for name, given in bound.items():
        if isinstance(given, ast.Name) and given.id.islower() and given.id != name:
            raise Lost(f"{given.id} is now {name}")
    if unnamed := keywords.keys() - signature.parameters.keys():
        raise Lost(f"no keyword {min(unnamed)}")


def cli_faults(page, parser):
    """Return a line for each command, flag and choice on the page that the parser lacks."""
    faults = []
    for line in re.findall(r"(?m)^workbench ([^#\n]*)", page):
        try:
            _check_command(parser, re.sub(r"[][()]|\.\.\.| \|", "", line).split())
        except Lost as error:
            faults.append(f"workbench {line.strip()}: {error}")
    flags = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", page))
    return faults + [f"{flag}: no command has it" for flag in sorted(flags - _all_flags(parser))]


def commands_of(parser):
    found = (a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return next(found, {})


def _all_flags(parser):
    inner = map(_all_flags, commands_of(parser).values())
    return set(parser._option_string_actions).union(*inner)


def _check_command(parser, words):
    while commands := commands_of(parser):
        if (name := words.pop(0)) not in commands:
            raise Lost(f"no command {name}")
        parser = commands[name]
    positional, shown = 0, set()
    while words:
        if not (word := words.pop(0)).startswith("-"):
            positional += 1
            continue
        if (action := parser._option_string_actions.get(word)) is None:
            raise Lost(f"no flag {word}")
        shown.add(action)
        if (action.nargs != 0) != bool(words and not words[0].startswith("-")):
            raise Lost(f"{word} takes {'no' if action.nargs == 0 else 'a'} value")
        values = words.pop(0).split("|") if action.nargs != 0 else []
        if lost := [v for v in values if action.choices and v not in action.choices]:
            raise Lost(f"{word} has no choice {lost[0]}")
    if needed := [a for a in parser._option_string_actions.values() if a.required > (a in shown)]:
        raise Lost(f"now needs {needed[0].option_strings[0]}")
    counts = [action.nargs for action in parser._actions if not action.option_strings]
    too_many = positional > len(counts) and not {"*", "+"} & set(counts)
    if too_many or positional < counts.count(None) + counts.count("+"):
        raise Lost(f"does not take {positional} arguments")
