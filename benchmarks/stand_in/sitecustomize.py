"""On PYTHONPATH, this has a worker or an actor only pretend to run calls. cores.py says why."""

import asyncio
import os
import pickle
import random
import sys

from kernelexec.common import sizes

sizes.machine_cpus = lambda: 64  # Before the other modules import it.

from kernelexec.backends.local import workers  # noqa: E402
from kernelexec.backends.local.backend import LocalBackend  # noqa: E402

workers.CALLS_A_LOOP /= 10
if "serve" in sys.orig_argv:
    from kernelexec.server.fronts import server

    server.CALLS_A_SERVER /= 10
run_for_real = LocalBackend._attempt_call
first_result = []
cores = asyncio.Semaphore(4)


async def pretend(*arguments):
    async with cores:
        if not first_result:
            first_result.append(pickle.dumps(await run_for_real(*arguments)))
        # Answers that came together would be cheaper to carry than real ones.
        await asyncio.sleep(float(os.environ["STAND_IN_SECONDS"]) * random.uniform(0.5, 1.5))
    return pickle.loads(first_result[0])


LocalBackend._attempt_call = pretend
