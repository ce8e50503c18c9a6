"""Argument checks, the reference, and the calls into the extension."""
