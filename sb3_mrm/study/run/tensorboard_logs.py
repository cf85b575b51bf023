"""A finished run as a TensorBoard log. It is made from the record, so it needs no disk on a worker."""

import tempfile
from pathlib import Path

import numpy as np

from sb3_mrm.extras import require
from sb3_mrm.study.folder import StudyFolder, as_file_name, write_atomically
from sb3_mrm.study.plan import Arm, Plan


def write_log(folder: StudyFolder, plan: Plan, arm: Arm, seed: int) -> None:
    """Write it if the plan asks for it, the run has finished, and it is not there yet."""
    name = f"{as_file_name(plan.task)}/{as_file_name(arm.name)}-{arm.fingerprint[:6]}/seed-{seed}"
    path = Path(folder.path, "tensorboard", name.lstrip("/"), "events.out.tfevents.0")
    if not plan.tensorboard or path.exists() or not (record := folder.read_run(arm, seed)):
        return
    with tempfile.TemporaryDirectory() as scratch:
        with require("torch.utils.tensorboard", "study").SummaryWriter(scratch) as writer:
            for one in record["evaluations"]:
                writer.add_scalar("eval/mean_reward", np.mean(one["return"]), one["step"])
            writer.add_scalar("eval/final_return", np.mean(record["final"]["return"]), record["steps"])
            for one in record["checkpoints"]:
                scalars = dict(one["logged"])
                recent = slice(max(one["episode"] - plan.window, 0), one["episode"])
                for key, tag in {"return": "rollout/ep_rew_mean", "length": "rollout/ep_len_mean"}.items():
                    scalars[tag] = np.mean(record["episodes"][key][recent]) if one["episode"] else None
                for key in ("sampled", "td_error"):
                    for label, value in zip(record["partitions"], one.get(key, ()), strict=False):
                        scalars[f"replay_{key}/{label}"] = value
                for tag, value in scalars.items():
                    if value is not None:
                        writer.add_scalar(tag, value, one["step"])
        write_atomically(path, next(Path(scratch).iterdir()).read_bytes())
