"""How the process starts and ends."""

import subprocess
import sys

from tests.helpers import ROOT

BUSY_AT_EXIT = """
import atexit, threading, torch
from neo_train import cli
from neo_train.__main__ import main

def work():
    while True:
        torch.ones(64, 64) @ torch.ones(64, 64)

def command():
    threading.Thread(target=work, daemon=True).start()
    atexit.register(print, "cleaned up")
    return 3

cli.main = command
main()
"""

SIGNALLED_EARLY = """
import os, signal, time
from neo_train.data.workers import Pool, start_server

numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
for number in numbers:
    signal.signal(number, lambda *caught: None)
start_server()
time.sleep(0.3)
with Pool(os.getpid, 1) as pool:
    workers = set()
    for number in (*numbers, 0):
        os.killpg(0, number)
        workers.add(pool.call())
print(len(workers), sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])))
"""


def python(code):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, start_new_session=True)


def test_a_thread_inside_torch_does_not_abort_the_exit():
    result = python(BUSY_AT_EXIT)
    assert (result.returncode, result.stdout, result.stderr) == (3, "cleaned up\n", "")


def test_signals_to_the_whole_group_reach_no_worker_even_as_it_starts():
    result = python(SIGNALLED_EARLY)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1 []\n", "")
