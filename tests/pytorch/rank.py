"""One rank of the job that runs all cases, since importing PyTorch takes longer than any of them."""

import faulthandler
import json
import sys
import traceback
import warnings
from pathlib import Path

import torch.distributed as dist

import refcomm.torch  # noqa: F401
from tests.pytorch import calls, training

warnings.simplefilter("ignore")
outcomes = {}
for case in [*calls.CASES, *training.CASES]:
    if case.__name__ not in sys.argv[1:]:
        continue
    faulthandler.dump_traceback_later(60, exit=True)
    dist.init_process_group("refcomm", init_method="mpi://")
    rank = dist.get_rank()
    try:
        case(rank, dist.get_world_size())
        outcomes[case.__name__] = "passed"
    except BaseException:
        outcomes[case.__name__] = traceback.format_exc()
    Path(f"outcomes.{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()
