"""Patches that exist only in the processes of an experiment's cases, and so are never uninstalled.

Each module has `install_patches(library_module, playback)`.
"""
