"""The shipped scripts, with real launchers and two nodes on loopback."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.helpers import CHECKPOINT, ROOT, finish, free_port, loopback, metrics, on_ranks, settings, start, train
from tests.train.test_resume import assert_same_run, saved_steps, steps_logged, wait_for

pytestmark = pytest.mark.slow
AWKWARD = 'it\'s a "run" $HOME {1,2} 100%n;'


@pytest.fixture
def env():
    return loopback() | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def need(*programs):
    if (missing := [name for name in programs if not shutil.which(name)]) and not os.environ.get("CI"):
        pytest.skip(f"needs {', '.join(missing)}")


def test_torchrun_on_two_nodes_saves_on_a_signal_and_resumes(tmp_path, mixed_shards, env):
    run_dir, steps = tmp_path / AWKWARD, "train.steps=40"
    command = [ROOT / "launch" / "torchrun.sh", *settings(run_dir, mixed_shards, steps, "data.workers=1")]

    def launch():
        return [start(command, {**env, "NODES": "2", "NODE_RANK": node, "RANKS_PER_NODE": "1"}) for node in "01"]

    wait_for(lambda: steps_logged(run_dir) >= 2, nodes := launch())
    for node in nodes:
        node.send_signal(signal.SIGUSR1)
    finish(nodes)
    assert saved_steps(run_dir) == [steps_logged(run_dir)] != [40]
    results = finish(launch())
    assert [result.code for result in results] == [0, 0] and "on 2 x cpu" in results[0].err, results
    train(tmp_path / "unbroken", mixed_shards, steps)
    assert_same_run(run_dir, tmp_path / "unbroken", tolerance=1e-3)


def test_the_deepspeed_launcher_on_two_hosts_keeps_the_arguments_whole(tmp_path, mixed_shards, env):
    need("pdsh")
    (ssh := tmp_path / "ssh").write_text(
        '#!/bin/bash\nwhile [[ $1 != 127.0.0.* ]]; do shift; done\nshift\nexec bash -c "$*"\n'
    )  # as ssh does, but on this machine
    ssh.chmod(0o755)
    (tmp_path / "hostfile").write_text("127.0.0.1 slots=1\n127.0.0.2 slots=1\n")
    command = [
        ROOT / "launch" / "deepspeed.sh",
        tmp_path / "hostfile",
        *settings(tmp_path / AWKWARD, mixed_shards),
    ]
    (result,) = finish([start(command, {**env, "PATH": f"{tmp_path}:{env['PATH']}"})])
    assert result.code == 0 and "on 2 x cpu" in result.err, result.err
    train(tmp_path / "unbroken", mixed_shards)
    assert_same_run(tmp_path / AWKWARD, tmp_path / "unbroken", tolerance=1e-4)


class Slurm:
    def __init__(self, folder, env):
        self.folder, self.env = folder, {**env, "SLURM_CONF": str(folder / "slurm.conf")}

    def __call__(self, *command, **env):
        result = subprocess.run(
            list(map(str, command)), env=self.env | env, cwd=self.folder, capture_output=True, text=True
        )
        return result.stdout.strip()

    def submit(self, *arguments, **env):
        sizes = "--nodes=2", "--ntasks-per-node=1", "--output=job.log"
        return self("sbatch", "--parsable", *sizes, ROOT / "launch" / "slurm.sh", *arguments, **env)

    def field(self, job, name):
        return re.search(rf"{name}=(\S+)", self("scontrol", "show", "job", job))[1]

    def wait_for(self, condition):
        deadline = time.monotonic() + 240
        while not condition():
            assert time.monotonic() < deadline, self("tail", "-n30", "job.log", "slurmctld.log")
            time.sleep(0.02)

    def outcome(self, job):
        self.wait_for(lambda: self.field(job, "JobState") in ("COMPLETED", "FAILED", "CANCELLED"))
        return self.field(job, "JobState"), int(self.field(job, "Restarts"))


@pytest.fixture
def slurm(env):
    need("slurmctld", "slurmd", "munged", "sbatch")
    if os.geteuid() != 0:
        pytest.skip("slurmd needs root")
    host = socket.gethostname().partition(".")[0]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))  # socket paths must be short
        folder.chmod(0o755)
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        nodes = "\n".join(
            f"NodeName={n} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=1" for n in ("n1", "n2")
        )
        (folder / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={free_port()}
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
{nodes}
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
""")
        cluster = Slurm(folder, env)

        def daemon(*command):
            process = subprocess.Popen(
                command, env=cluster.env, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.callback(process.wait, 30)
            stack.callback(process.terminate)

        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        daemon("munged", "--foreground", "--force", f"--socket={folder}/munge", *files)
        cluster.wait_for((folder / "munge").exists)
        daemon("slurmctld", "-D")
        for node in ("n1", "n2"):
            daemon("slurmd", "-D", "-N", node)
        cluster.wait_for(lambda: cluster("sinfo", "--noheader", "--partition=low", "--format=%D %t") == "2 idle")
        yield cluster
        cluster("scancel", "--user=root")
        cluster.wait_for(lambda: not cluster("squeue", "--noheader"))


def test_one_slurm_job_runs_three_stages_through_a_preemption_and_a_time_limit(tmp_path, mixed_shards, slurm):
    run_dir, stages = tmp_path / AWKWARD, {"pretrain": 40, "midtrain": 40, "sft": 3}
    shared = [
        word for word in settings(run_dir, mixed_shards) if not word.startswith(("stage=", "run.dir=", "train.steps="))
    ]
    job = slurm.submit(run_dir, *shared, *(f"{stage}:train.steps={steps}" for stage, steps in stages.items()))

    def has_begun(stage):
        return (path := run_dir / stage / "metrics.jsonl").exists() and path.stat().st_size

    slurm.wait_for(lambda: has_begun("pretrain"))
    slurm("sbatch", "--partition=high", "--nodes=2", "--wrap=true")
    slurm.wait_for(lambda: has_begun("midtrain"))
    slurm("scancel", "--batch", "--signal=USR1", job)  # as Slurm does ahead of the time limit
    assert slurm.outcome(job) == ("COMPLETED", 2)
    assert (slurm.folder / "job.log").read_text().count("Resuming after step") == 2

    commands = [
        settings(
            tmp_path / "unbroken",
            mixed_shards,
            f"stage={stage}",
            f"train.steps={steps}",
            f"init_from={CHECKPOINT if stage == 'pretrain' else 'null'}",
        )
        for stage, steps in stages.items()
    ]
    on_ranks(2, commands, tmp_path)
    for stage, steps in stages.items():
        assert_same_run(run_dir, tmp_path / "unbroken", stage)
        assert metrics(run_dir, "step", stage)[-1] == steps


def test_slurm_does_not_requeue_what_keeps_failing_or_was_cancelled(tmp_path, slurm):
    def submit(behaviour, *overrides):
        (runner := tmp_path / "runner").write_text(f"#!/bin/bash\n[[ $* == *--cfg ]] && exit\n{behaviour}\n")
        runner.chmod(0o755)
        return slurm.submit(tmp_path / "run", *overrides, RUNNER=str(runner))

    assert slurm.outcome(submit("exit 1")) == ("FAILED", 2)
    assert slurm.outcome(
        submit(f"mkdir -p {tmp_path}/run/pretrain; echo Bad > {tmp_path}/run/pretrain/error.txt; exit 1")
    ) == ("FAILED", 0)
    assert slurm.outcome(submit("exit", "midtrian:optim.lr=1")) == ("FAILED", 0)
    assert slurm.outcome(slurm.submit(tmp_path / "run", "sft:optim.lrr=1")) == ("FAILED", 0)
    job = submit(f"trap exit TERM; touch {tmp_path}/running; sleep 100 & wait")
    slurm.wait_for((tmp_path / "running").exists)
    slurm("scancel", job)
    assert slurm.outcome(job) == ("CANCELLED", 0)


def test_slurm_finishes_a_users_own_stage_that_sets_no_name(tmp_path, mixed_shards, slurm):
    (tmp_path / "stage").mkdir()
    (tmp_path / "stage" / "mine.yaml").write_text("# @package _global_\ndefaults:\n  - sft\n")
    shared = [word for word in settings(tmp_path, mixed_shards) if not word.startswith(("stage=", "run.dir="))]
    job = slurm.submit(tmp_path / "run", *shared, "--config-dir", tmp_path, STAGES="mine")
    assert slurm.outcome(job) == ("COMPLETED", 0) and metrics(tmp_path / "run", "step", "mine") == [1, 2, 3, 4]
