"""The public API documents itself, and an editor can complete its settings."""

import doctest
import inspect
import re
from dataclasses import fields
from pkgutil import resolve_name
from typing import get_type_hints

import pytest

from docs.build import PREAMBLE, PUBLIC
from funit import settings as funit_settings
from leftmod import settings
from tests.test_manual import short, stock, world  # noqa: F401

NAMES = [name for names in PUBLIC.values() for name in names]
TEXTS = {name: inspect.getdoc(resolve_name(name)) for name in NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_documents_its_arguments_and_result_with_an_example(name):
    public, text = resolve_name(name), TEXTS[name]
    assert ">>> " in text
    if not inspect.isclass(public):
        signature = inspect.signature(public)
        arguments = re.search(r"^Args:\n(.*?)\n\n", text, re.DOTALL | re.MULTILINE)[1]
        assert re.findall(r"^    \**(\w+):", arguments, re.MULTILINE) == [*signature.parameters]
        if "None" not in str(signature.return_annotation):
            assert re.search("^(Returns|Yields):", text, re.MULTILINE)


def test_the_examples_run(world):  # noqa: F811
    stock()
    names, runner = {}, doctest.DocTestRunner()
    for name in NAMES:
        exec(PREAMBLE.split("```")[1].removeprefix("python"), names)
        test = doctest.DocTestParser().get_doctest(TEXTS[name], names, name, None, None)
        runner.run(test, clear_globs=False)
        names = test.globs
        if "mine" in (store := names["leftmod"].AdapterStore()):
            store.delete("mine")
    assert runner.failures == 0 and runner.tries > len(NAMES)


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        (settings, "Train"),
        (settings, "Pretrain"),
        (funit_settings, "Funit"),
        (funit_settings, "Sharpen"),
    ],
)
def test_the_keyword_arguments_are_the_settings(module, kind):
    declared, keywords = (getattr(module, kind + each) for each in ("Settings", "Options"))
    hints = get_type_hints(declared)
    named = {field.name: hints[field.name] for field in fields(declared) if field.name != "traits"}
    assert get_type_hints(keywords) == named
