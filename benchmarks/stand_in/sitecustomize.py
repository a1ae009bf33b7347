"""On PYTHONPATH, this has a worker or an actor answer every call with its first result, at once.

The process in front of it then runs flat out, as it would on a machine with cores to spare.
"""

from kernelexec.backends.local.backend import LocalBackend

run_for_real = LocalBackend._attempt_call
first_result = []


async def answer_at_once(*arguments):
    if not first_result:
        first_result.append(await run_for_real(*arguments))
    return first_result[0]


LocalBackend._attempt_call = answer_at_once
