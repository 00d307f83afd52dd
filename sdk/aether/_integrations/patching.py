"""Reversible replacement of an attribute of another library's class or module."""

from collections.abc import Callable
from typing import Any

from aether._runtime import runtime

type WrapperFactory = Callable[[Any], Any]
"""Takes the original attribute and returns its replacement. Each factory identifies one patch."""


class _Patch:
    def __init__(self, owner: object, name: str, original: object, wrapper: object) -> None:
        self.owner, self.name = owner, name
        self.original, self.wrapper = original, wrapper
        self.is_active = True


def install_patch(owner: object, name: str, create_wrapper: WrapperFactory) -> None:
    """Replace `owner.name` with `create_wrapper(original)`, unless this patch is already in place.

    `original` is the entry in `vars(owner)`, so a class method arrives as a `classmethod` object.
    """
    if patch := runtime.patches.get(create_wrapper):
        patch.is_active = True
        return
    original = vars(owner)[name]
    patch = runtime.patches[create_wrapper] = _Patch(owner, name, original, create_wrapper(original))
    setattr(owner, name, patch.wrapper)


def uninstall_patch(create_wrapper: WrapperFactory) -> None:
    """Restore the original attribute.

    If other code has patched the attribute since, restoring it would remove that patch too. The wrapper then
    stays in place and is only deactivated: see `is_patch_active`.
    """
    if patch := runtime.patches.get(create_wrapper):
        patch.is_active = False
        if vars(patch.owner).get(patch.name) is patch.wrapper:
            setattr(patch.owner, patch.name, patch.original)
            del runtime.patches[create_wrapper]


def is_patch_active(create_wrapper: WrapperFactory) -> bool:
    """While this is false, the wrapper must only call the original."""
    patch = runtime.patches.get(create_wrapper)
    return patch is not None and patch.is_active
