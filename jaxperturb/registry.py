"""The built-in methods by name. A new one needs a line here, and an export in `__init__.pyi`.

A method's module is imported only when it is used, so that --help does not wait for JAX.
"""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

# The first of each kind is its command's default.
EXPLAINERS = {
    "meaningful": "jaxperturb.explain.meaningful:meaningful_perturbation",
    "pixel-mask": "jaxperturb.explain.pixel_mask:pixel_mask",
    "extremal": "jaxperturb.explain.extremal:extremal_perturbation",
    "grad-cam": "jaxperturb.explain.grad_cam:grad_cam",
    "wavelet-mask": "jaxperturb.explain.wavelet_mask:wavelet_mask",
    "shearlet-mask": "jaxperturb.explain.shearlet_mask:shearlet_mask",
    "integrated-gradients": "jaxperturb.explain.integrated_gradients:integrated_gradients",
    "smooth-grad": "jaxperturb.explain.smooth_grad:smooth_grad",
    "occlusion": "jaxperturb.explain.occlusion:occlusion",
    "rise": "jaxperturb.explain.rise:rise",
}
ATTACKS = {
    "pgd": "jaxperturb.attack.pgd:pgd",
    "apgd": "jaxperturb.attack.apgd:apgd",
    "fool": "jaxperturb.attack.fool:fool",
    "square": "jaxperturb.attack.square:square",
    "fab": "jaxperturb.attack.fab:fab",
    "min-norm": "jaxperturb.attack.min_norm:min_norm",
}
DEFENCES = {
    "defend": "jaxperturb.defend.removal:remove_patch",
    "certified": "jaxperturb.defend.certificate:certify_patch",
}
# What --defence can put a model behind.
DEFENDERS = {
    "jpeg": "jaxperturb.defend.inputs:JPEG",
    "bit-depth": "jaxperturb.defend.inputs:BitDepth",
    "noise": "jaxperturb.defend.inputs:GaussianNoise",
    "resize-pad": "jaxperturb.defend.inputs:ResizeAndPad",
    "remove-patch": "jaxperturb.defend.removal:defended",
    "double-masking": "jaxperturb.defend.double_masking:DoubleMasking",
}


def all_methods() -> dict[str, str]:
    """Each built-in method's name, and where its function is."""
    return EXPLAINERS | ATTACKS | DEFENCES


def load_method(name: str, among: dict[str, str] | None = None) -> Callable[..., object]:
    """Import a built-in method, or a user's own from "package.module:name" or "file.py:name"."""
    among = all_methods() if among is None else among
    module_name, _, function_name = among.get(name, name).rpartition(":")
    if not module_name:
        return _load_variant(name, among)
    if module_name.endswith(".py"):
        module_name = _make_importable(Path(module_name))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        # A package that the user's module itself needs is another fault, with its own traceback.
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise ValueError(f"Cannot find the module {module_name} of the method {name}.") from error
    function = getattr(module, function_name, None)
    if not callable(function):
        raise ValueError(f"{module_name} has no function {function_name!r}.")
    return function


def _load_variant(name: str, among: dict[str, str]) -> Callable[..., object]:
    """Find the method that has declared this name among its variants, and bind its settings."""
    functions = (load_method(method, among) for method in among)
    variants = {
        variant: partial(function, **settings)
        for function in functions
        if hasattr(function, "declaration")
        for variant, settings in function.declaration.variants.items()
    }
    if name not in variants:
        raise ValueError(
            f"There is no method {name!r} here. Choose from {', '.join([*among, *variants])}, or "
            "give your own as package.module:name."
        )
    return variants[name]


def _make_importable(file: Path) -> str:
    """Put a file's folder on the search path, and return the file's name as a module."""
    if not file.is_file():
        raise ValueError(f"There is no file {file}.")
    imported = sys.modules.get(file.stem)
    if imported and Path(getattr(imported, "__file__", None) or "").resolve() != file.resolve():
        raise ValueError(f"Another module is called {file.stem} already, so rename {file}.")
    sys.path.insert(0, str(file.resolve().parent))
    return file.stem


def location_of(function: object) -> str:
    """Where a function is defined, as "package.module:name"."""
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{named.__module__}:{getattr(named, '__qualname__', '')}"


def name_of(function: object) -> str:
    """A method's name in the registry, or else its location."""
    location = location_of(function)
    names = {place: name for name, place in all_methods().items()}
    return names.get(location, location)
