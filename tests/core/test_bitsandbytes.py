import subprocess
import sys

import pytest

from asr_train.core.private_apis import cpu_has_bf16_instructions

PROGRAM = """
import sys
import kernels
kernels.get_kernel = lambda name, **options: sys.exit(f"{name} was fetched")
from asr_train.core.bitsandbytes import import_peft
import_peft()
import bitsandbytes
assert sys.modules["kernels"] is kernels
"""


@pytest.mark.slow
@pytest.mark.skipif(not cpu_has_bf16_instructions(), reason="only a CPU with bf16 has the kernel")
def test_no_kernel_is_fetched_from_the_hub():
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "kernels" not in result.stderr
