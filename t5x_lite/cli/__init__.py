"""Flags in, text out: one module a command."""
