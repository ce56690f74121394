"""Makes the class of each row of the registry: its processor, with the row's fields."""

import pkgutil

from foveal.config import families
from foveal.processors.base import Family


def _make_class(spec: families.FamilySpec) -> type[Family]:
    processor = pkgutil.resolve_name(f"foveal.processors.{spec.processor}")
    fields = {"title": spec.title, "model_types": spec.model_types, "template": spec.template}
    return type(processor.__name__, (processor,), fields)


FAMILIES = tuple(_make_class(spec) for spec in families.FAMILIES)
