"""Toolchains, the cache of binaries, and loading one."""
