"""The reader of TVMScript. It interprets the syntax tree itself, and never hands any of it to Python."""

from compiler.frontend.tvmscript.module import parse

__all__ = ["parse"]
