"""What `R.emit_te` may name."""

from compiler.frontend.tvmscript.evaluator import Builtins

TOPI = Builtins()
