"""The entry of `aether.instrument`. Importing this package registers the patches that its wrappers share."""

from aether._integrations import registry


def install() -> None:
    registry.install_if_enabled()


def uninstall() -> None:
    """The wrappers still need the patches, which monitor no other call once `instrument` is undone."""
