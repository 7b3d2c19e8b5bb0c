import inspect

import pytest

import pipeline


@pytest.mark.parametrize(("name", "first_parameter"), [("train", "data"), ("load", "model"), ("evaluate", "model")])
def test_public_signatures_can_be_inspected_despite_lazy_imports(name, first_parameter):
    assert next(iter(inspect.signature(getattr(pipeline, name)).parameters)) == first_parameter
