"""The conformance suites find a base class's implementations here, so that a new one is tested as soon as it exists."""

import importlib
import inspect
import pkgutil

import fedray

for found in pkgutil.walk_packages(fedray.__path__, "fedray."):
    if found.name.split(".")[1] in ("data", "tasks", "timing", "methods", "training"):
        importlib.import_module(found.name)


def implementations(base):
    """List the package's concrete subclasses of a base class."""
    classes = {descendant for child in base.__subclasses__() for descendant in (child, *implementations(child))}
    concrete = [kind for kind in classes if kind.__module__.startswith("fedray.") and not inspect.isabstract(kind)]
    return sorted(concrete, key=lambda kind: kind.__name__)


def instances(base, **required):
    """Make one of each implementation, with those of the given settings that it has no default for."""
    return [
        kind(**{key: required[key] for key, field in kind.model_fields.items() if field.is_required()})
        for kind in implementations(base)
    ]


def name(instance):
    return type(instance).__name__
