"""A chat template cannot run code, run for ever or fill the memory, and may do all that real ones do."""

import tracemalloc
from datetime import datetime

import pytest
from tiny_checkpoints import refusal

from nanobst.tokenizer import templates
from nanobst.tokenizer.templates import render


@pytest.mark.parametrize(
    "template, named",
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "template failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'README.md' %}", "template failed"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "does not come to an end"),
    ],
)
def test_a_bad_template_gets_one_line(template, named):
    assert named in refusal(render, template, datetime.now(), messages=[])


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set s = 'a' * 10**7 %}{% for n in range(10**5) if 'ab' in s %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n-1) }}{{ f(n-1) }}{% endif %}{% endmacro %}{{ f(40) }}",
        "{% for n in [40] recursive %}{% if n %}{{ loop([n-1, n-1]) }}{% endif %}{% endfor %}",
    ],
)
def test_a_template_is_stopped_when_its_time_is_up(template, monkeypatch):
    monkeypatch.setattr(templates, "MAX_SECONDS", 0.02)
    assert "0.02 seconds" in refusal(render, template, datetime.now())


GROWING = [
    "'a' * 10**10",
    "10**10 * [1]",
    "'a' | center(10**9)",
    "'a'.ljust(10**9)",
    "('a\\n' * 10**5) | indent(width=10**4)",
    "('a' * 10**5) | replace('a', 'b' * 10**4)",
    "('a' * 10**5).replace('', 'b' * 10**4)",
    "range(10**3) | join('b' * 10**6)",
    "('b' * 10**6).join(range(10**3) | map('string'))",
    "range(10**3) | map('center', 10**6) | list",
    "[1] | batch(10**8, 0) | list",
    "[1] | tojson(indent=10**9)",
    "'%1000000000s' % 'a'",
    "'%*s' | format(10**9, 'a')",
    "'{:>1000000000}'.format('a')",
    "'{:{}}'.format('a', 10**9)",
    "('{0}' * 10**4).format('a' * 10**5)",
    "[['a' * 10**4] * 10**3] * 10**2",
    "9 ** (10**6)",
]


@pytest.mark.parametrize(
    "template",
    [
        *("{{ " + expression + " }}" for expression in GROWING),
        "{% for i in range(99999) %}{{ 'a' * 9999 }}{% endfor %}",
        "{% set s %}{% for i in range(2000) %}{{ 'a' * 9999 }}{% endfor %}{% endset %}",
        "{% set n = namespace(s='a') %}{% for i in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% macro f(s) %}{{ f(s + s) }}{% endmacro %}{{ f('a') }}",
    ],
)
def test_a_template_is_stopped_before_it_makes_too_much(template):
    tracemalloc.start()
    try:
        assert "characters" in refusal(render, template, datetime.now())
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


def test_a_template_may_do_all_of_that_in_measure():
    template = (
        "{% macro m() %}<{{ caller() }}>{% endmacro %}{% call m() %}{{ 'a' | center(3) }}{% endcall %}"
        "{% for a, b in [(1, 2), (3, 4)] if a > 1 %}{{ '%d:%s' % (1700000000, b) }}{% endfor %}"
        "{{ ' {:>3} {}'.format('x', 10**12) }} {{ '-'.join(range(3) | map('string')) }}"
        " {{ text | replace('x', text) | length }}"
        "{% filter upper | trim %} a{% endfilter %}{% set s | trim %} b {% endset %}{{ s * (7 % 5) }}"
    )
    text = render(template, datetime.now(), text="x" + "y" * 99_999)
    assert text == "< a >1700000000:4   x 1000000000000 0-1-2 199999Abb"
