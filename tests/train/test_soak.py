"""Thirty seeded interruptions. `make soak` runs it."""

import random
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.helpers import conversations, finish, on_ranks, read_lines, settings, start_ranks, write_shards
from tests.train.test_resume import assert_same_run, saved_steps, steps_logged, wait_for

RECORDER = """
import json, os
from neo_train.__main__ import main
from neo_train.train.reporter import Reporter

record = Reporter.record
def recording(self, step, totals, *rest):
    ids = [name for own in self.world.on_all(lambda: [name for name, _ in totals.losses]) for name in own]
    if self.world.is_first:
        with open(os.environ["SEEN"], "a") as file:
            file.write(json.dumps([step.cursor.step, ids]) + "\\n")
    return record(self, step, totals, *rest)

Reporter.record = recording
main()
"""


@pytest.mark.soak
def test_thirty_interruptions_end_where_an_unbroken_run_does(tmp_path):
    rng, data = random.Random(0), write_shards(tmp_path / "data", conversations(1500), shards=3)
    (tmp_path / "recorder.py").write_text(RECORDER)
    env, run_dir = {"PYTHONPATH": str(tmp_path), "SEEN": str(tmp_path / "seen.jsonl")}, tmp_path / "run"
    shared = [
        "train.steps=null",
        "train.epochs=1",
        "train.pack_tokens=null",
        "train.context=[192,256]",
        "train.packs_per_step=3",
    ]
    shared += ["optim.lr=1e-4", "stage.trains=[patch_embed,pre_buffer,spatial_qk]"]

    def launch(ranks, zero):
        command = settings(
            run_dir, data, *shared, "checkpoint.every_steps=2", "checkpoint.keep=1", f"engine.zero_stage={zero}"
        )
        return start_ranks(ranks, "train", *command, module="recorder", env=env)

    for event in range(30):
        ranks, zero, number = (
            rng.randint(1, 3),
            rng.randint(1, 3),
            rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1]),
        )
        target, processes = steps_logged(run_dir) + rng.randint(1, 4), launch(ranks, zero)
        wait_for(lambda target=target: steps_logged(run_dir) >= target, processes)
        time.sleep(rng.choice([0, 0.01, 0.1]) * rng.random())
        rng.choice(processes).send_signal(number)
        results = finish(processes)
        assert number == signal.SIGKILL or not any(each.code for each in results), "".join(r.err for r in results)
        print(f"{event + 1}: {number.name} on {ranks} ranks with ZeRO {zero}; saved {saved_steps(run_dir)}")
    assert finish(launch(1, 1))[0].code == 0

    on_ranks(1, [settings(tmp_path / "unbroken", data, *shared)], tmp_path)
    assert_same_run(run_dir, tmp_path / "unbroken", tolerance=1e-4)
    last_try = dict(read_lines(Path(env["SEEN"])))
    assert Counter(name for ids in last_try.values() for name in ids) == Counter(f"s{n}" for n in range(1500))
