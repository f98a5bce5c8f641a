"""The diagnostics of builds that fail for another reason than a fault that the compiler found."""

import signal

from pydantic import ByteSize

from api_schemas.diagnostics import Diagnostic
from api_schemas.problems import internal_error

OUT_OF_MEMORY_STATUS = 12
"""A child's exit status when it lacks the memory even to say so."""


def out_of_time(seconds: float) -> Diagnostic:
    return Diagnostic(
        message=f"the compile was stopped at the time limit of {seconds:g} s",
        hint="the worker's SHARDFORGE_COMPILE_SECONDS sets the limit",
    )


def out_of_memory(most_bytes: int) -> Diagnostic:
    return Diagnostic(
        message=f"the compile ran out of memory at the limit of {ByteSize(most_bytes).human_readable()}",
        hint="the worker's SHARDFORGE_COMPILE_MEMORY sets the limit",
    )


def child_died(status: int, most_bytes: int) -> Diagnostic:
    if status == OUT_OF_MEMORY_STATUS:
        return out_of_memory(most_bytes)
    if status == -signal.SIGKILL:
        return Diagnostic(
            message="the compiler's process was killed",
            hint="the worker's machine may have run out of memory; submit the job again",
        )
    how = f"by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"with status {status}"
    return internal_error(f"the compiler's process ended {how}; the worker's log may say why")


def too_many_attempts(attempts: int) -> Diagnostic:
    return Diagnostic(
        message=f"the compile was given up after attempt {attempts}: each was cut short by the loss of its worker",
        hint="see the workers' logs, and submit the job again",
    )


def module_lost() -> Diagnostic:
    return Diagnostic(message="the stored copy of the module is missing or damaged", hint="submit the module again")
