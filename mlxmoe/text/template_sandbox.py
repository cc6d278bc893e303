"""Renders a chat template as transformers does, but within `template_limits`.

The limits are checked at each turn of a loop, at each call of a macro, and where a text can grow. The commonest lookups
take a shorter way than in Jinja's sandbox, which pays for that.
"""

import json
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache, partial, reduce, wraps
from types import BuiltinMethodType, MethodType
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer
from transformers.utils.chat_template_utils import _compile_jinja_template

from mlxmoe.text.template_limits import (
    LEAST_COUNTED,
    MOST_ADDED,
    SIZE_ESTIMATES,
    Limits,
    seconds_for,
    size_of_operation,
)

_limits: ContextVar[Limits] = ContextVar("limits")  # of the rendering that is under way in this thread

_SCALARS = frozenset({str, int, float, bool, type(None)})
_DICTIONARY_ATTRIBUTES = frozenset(dir(dict))
# Those that templates use most. Jinja's sandbox allows them too, but only after several checks.
_SAFE_ATTRIBUTES = {
    dict: {"get", "items"},
    str: {"strip", "lstrip", "rstrip", "startswith", "endswith"},
    LoopContext: {"first", "last", "index", "index0"},
}
_UNBOUNDED_METHODS = ("translate", "to_bytes", "encode")  # their results' sizes are not estimated
# These make nothing new, so they need no checks.
_PLAIN_FILTERS = frozenset({"length", "count", "default", "d", "first", "last", "items", "int", "float"})
# These never turn a list into text. Templates apply them to the whole history, which is too long to measure each time.
_LIST_FILTERS = frozenset({"list", "map", "select", "reject", "selectattr", "rejectattr", "reverse", "dictsort"})
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def render(
    source: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], seconds: float | None = None
) -> str:
    """The template's text for these messages. Raises `LimitReached`, or whatever the template itself raises."""
    given = {"tools": None, "documents": None, **variables, "messages": list(map(_with_reasoning_keys, messages))}
    plain = _plain(given)
    limits = Limits(seconds or seconds_for(len(messages)), plain)
    token = _limits.set(limits)
    try:
        return _compiled(source).render(plain)
    finally:
        _limits.reset(token)


def _with_reasoning_keys(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Templates look for reasoning under either of two keys."""
    for key in _REASONING_KEYS:
        if message.get(key) is not None:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


def _plain(value: Any) -> Any:
    """A copy in JSON's types, since a template could call the methods of any other."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, (dict, Mapping)):
        return {_plain(key): item if type(item) is str else _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    return json.loads(json.dumps(value))  # a subclass, such as an enum; or else a TypeError


@lru_cache(maxsize=16)
def _compiled(source: str) -> jinja2.Template:
    sandbox = _sandbox()
    tree = _Checks().visit(sandbox.parse(source))
    return sandbox.from_string(tree.set_environment(sandbox))


@cache
def _sandbox() -> "_Sandbox":
    """An environment with the tags, filters and functions of transformers' own."""
    theirs = _compile_jinja_template("").environment
    extensions = [type(extension) for extension in theirs.extensions.values()]
    # The optimizer would run a filter of constants once, as it compiles, and so drop the checks.
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False, finalize=_printable
    )
    sandbox.globals = {name: value for name, value in theirs.globals.items() if name != "lipsum"}
    sandbox.filters = dict(theirs.filters)
    for name in theirs.filters.keys() - _PLAIN_FILTERS:
        sandbox.filters[name] = _checked_filter(name, theirs.filters[name])
    sandbox.filters["check time"] = lambda _: _limits.get().check_time()
    sandbox.filters["concatenate"] = lambda parts: _concatenate(map(str, map(_printable, parts)))
    sandbox.filters["hold"] = _held
    sandbox.filters["add up"] = _add_up
    return sandbox


def _printable(value: Any) -> Any:
    """The value, unless it is a list or the like that would be too large as text."""
    if type(value) not in _SCALARS:
        _limits.get().check_printable(value)
    return value


def _held(value: Any) -> Any:
    """The value, which counts against the template's memory if it is large."""
    if sys.getsizeof(value) >= LEAST_COUNTED:
        _limits.get().hold(value)
    return value


def _add_up(terms: tuple[Any, ...]) -> Any:
    size = sum(map(operator.length_hint, terms))  # which is 0 for a number
    if size > MOST_ADDED:
        _limits.get().check_size(size)
    return _held(reduce(operator.add, terms))


def _concatenate(pieces: Iterable[str]) -> str:
    kept = []
    size = 0
    for piece in pieces:
        kept.append(piece)
        size += len(piece)
        if size > MOST_ADDED:  # spares the call for most pieces
            _limits.get().check_written(size)
    text: str = _held("".join(kept))
    return text


def _checked_call(name: str, function: Callable[..., Any], subject: Any, /, *given: Any, **named: Any) -> Any:
    """Calls a filter or a text's method, unless its result would be too large."""
    arguments = [list(each) if isinstance(each, Iterator) else each for each in given]
    if name not in _LIST_FILTERS:
        for value in (subject, *arguments, *named.values()):
            _printable(value)
    if name in SIZE_ESTIMATES:
        _limits.get().check_size(SIZE_ESTIMATES[name](subject, [*arguments, *named.values()]))
    return _held(function(*arguments, **named))


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    place = int(hasattr(function, "jinja_pass_arg"))  # of the subject: Jinja gives some filters its context first

    @wraps(function)
    def checked(*given: Any, **named: Any) -> Any:
        subject = given[place]
        if isinstance(subject, Iterator) and name not in _LIST_FILTERS:
            subject = list(subject)
        return _checked_call(name, partial(function, *given[:place], subject), subject, *given[place + 1 :], **named)

    return checked


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    concat = staticmethod(_concatenate)  # joins the output of a template, a macro or a block

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _printable(right)
        _limits.get().check_size(size_of_operation(operator, left, right))
        return _held(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *given: Any, **named: Any) -> Any:
        return _held(super().call(context, function, *given, **named))

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument not in _DICTIONARY_ATTRIBUTES:
            return obj[argument] if argument in obj else self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in _DICTIONARY_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is str and attribute == "split" and len(obj) < LEAST_COUNTED:
            return obj.split
        if attribute in _SAFE_ATTRIBUTES.get(type(obj), ()):
            return getattr(obj, attribute)
        if issubclass(type(obj), Namespace) and not attribute.startswith("_"):
            try:
                return getattr(obj, attribute)
            except AttributeError:
                return self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _UNBOUNDED_METHODS and super().is_safe_attribute(obj, attr, value)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        """Jinja passes every attribute through here, and uses what is returned in its place."""
        is_method = isinstance(value, BuiltinMethodType | MethodType)
        if not (is_method and value.__name__ in SIZE_ESTIMATES and isinstance(value.__self__, str)):
            return super().wrap_str_format(value)
        method = super().wrap_str_format(value) or value
        # Not a `partial`, whose attributes would hand the template the unchecked method.
        return lambda *given, **named: _checked_call(value.__name__, method, value.__self__, *given, **named)


class _Checks(NodeTransformer):
    """Adds the checks for which Jinja's sandbox has no hook to a template's syntax tree."""

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _filtered(nodes.Tuple(node.nodes, "load"), "concatenate").set_lineno(node.lineno)

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        """One check serves a whole sum, such as a + b + c."""
        terms = [node.right]
        first = node.left
        while isinstance(first, nodes.Add):
            terms.insert(0, first.right)
            first = first.left
        checked = [self.visit(term) for term in (first, *terms)]
        return _filtered(nodes.Tuple(checked, "load"), "add up").set_lineno(node.lineno)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        """A slice is a copy, which Jinja makes without the sandbox."""
        self.generic_visit(node)
        return _filtered(node, "hold").set_lineno(node.lineno) if isinstance(node.arg, nodes.Slice) else node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        _leave_when_idle(node)
        node.body.insert(0, _time_check(node.lineno))
        return node

    def visit_Macro(self, node: nodes.Macro) -> nodes.Node:
        self.generic_visit(node)
        node.body.insert(0, _time_check(node.lineno))
        return node


def _time_check(line: int) -> nodes.Node:
    return nodes.ExprStmt(_filtered(nodes.Const(None), "check time")).set_lineno(line)


def _filtered(value: nodes.Expr, name: str) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None)


def _leave_when_idle(loop: nodes.For) -> None:
    """Adds `break` to a search that idles to its end once it has set a flag.

    Gemma 4's template searches the history so for every message, which takes the square of its length. If a turn of
    the loop does nothing because of the flag, nothing changes the flag, and so no later turn does anything either.
    """
    match loop:
        case nodes.For(
            target=nodes.Name(name=counter),
            iter=nodes.Call(node=nodes.Name(name="range")),
            body=[nodes.If() as branch],
            else_=[],
            test=None,
        ) if _flag_holder(branch.test) not in (None, counter, "loop"):
            if not branch.body:
                branch.body = [nodes.Break(lineno=branch.lineno)]
            elif not branch.elif_ and not branch.else_:
                branch.else_ = [nodes.Break(lineno=branch.lineno)]


def _flag_holder(test: nodes.Node) -> str | None:
    """The `state` in a test such as `not state.found` or `state.role is none`. None for any other kind of test."""
    match test:
        case nodes.Not(node=inner) | nodes.Test(node=inner, name="none"):
            return _flag_holder(inner)
        case nodes.Getattr(node=nodes.Name(name=name)):
            return name
    return None
