"""No expression in a template takes much memory, however it gets there."""

import tracemalloc

import jinja2
import pytest

from mlxmoe.text import template_sandbox
from mlxmoe.text.template_limits import MOST_HELD, LimitReached

START = "{% set long = '猫' * 4000000 %}{% set ns = namespace(kept=[long]) %}"
MANY = "[" + "long, " * 40 + "]"
NESTED = "[[[[long[:999]] * 200] * 200] * 200] * 200"


def hoarding(expression):
    return "{% for n in range(40) %}{% set ns.kept = ns.kept + [" + expression + "] %}{% endfor %}"


@pytest.mark.parametrize(
    "body",
    [
        *(f"{{% set x = long | {name} %}}" for name in ("list", "sort", "join", "batch(1) | list", "select | list")),
        "{% set x = ('猫 ' * 3000000).split(' ') %}",
        "{% set x = ('猫\\n' * 3000000).splitlines() %}",
        "{% set x = [1] * 7000000 | int %}",
        f"{{{{ {MANY} }}}}",
        f"{{{{ {NESTED} }}}}",
        f"{{% set x = {{'a': [{MANY}]}} | tojson %}}",
        f"{{% set x = [{MANY}] | trim %}}",
        f"{{% set x = [{MANY}] ~ '' %}}",
        f"{{% set x = '%s' % [[{MANY}]] %}}",
        f"{{% set x = '{{}}'.format([{MANY}]) %}}",
        f"{{{{ namespace(a={MANY}) }}}}",
        f"{{{{ {{'a': {MANY}}}.values() }}}}",
        "{% set x = [" + "long ~ 1, " * 40 + "] %}",
        "{% set x = " + MANY + " | map('upper') | list %}",
        *map(hoarding, ("long + 'a'", "long[n:]", "long.upper()", "long | lower", "'猫' * 4000000")),
    ],
    ids=lambda body: body[-45:],
)
def test_a_template_is_stopped_before_it_takes_much_memory(body):
    template_sandbox.render("", [], {})  # which imports what it needs
    tracemalloc.start()
    try:
        with pytest.raises(LimitReached, match="of its own"):
            template_sandbox.render(START + body, [], {})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * MOST_HELD


def test_what_a_template_has_let_go_does_not_count():
    source = "{% set ns = namespace(out='') %}{% for m in messages %}{% set ns.out = ns.out + m.content %}{% endfor %}"
    source += "{{ ns.out.split('.')[1:] | map('trim') | join('-') }}"
    messages = [{"role": "user", "content": f"{n} " * 500 + "."} for n in range(1000)]  # 1 GB is made in all
    assert template_sandbox.render(source, messages, {}) == jinja2.Template(source).render(messages=messages)
