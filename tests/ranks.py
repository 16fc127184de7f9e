"""Runs a function on several real ranks. They are forked, so a case costs no imports."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist


def run_ranks(count, function, *args, timeout=180, backend="gloo", fork=True, **kwargs):
    """Return each rank's result. A failure, a crash or a hang on any rank fails the test."""
    context = multiprocessing.get_context("fork" if fork else "spawn")
    with tempfile.TemporaryDirectory() as folder:
        pipes = [context.Pipe(duplex=False) for _ in range(count)]
        job = (count, folder, backend, timeout, function, args, kwargs)
        ranks = [
            context.Process(target=_rank, args=(rank, sender, *job))
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for process, (_, sender) in zip(ranks, pipes, strict=True):
                process.start()
                sender.close()
            return _collect([receiver for receiver, _ in pipes], time.monotonic() + timeout)
        finally:
            for process in ranks:
                process.kill()
                process.join()


def _collect(receivers, deadline):
    results = {}
    while len(results) < len(receivers):
        waiting = [r for rank, r in enumerate(receivers) if rank not in results]
        ready = wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            pytest.fail(f"only ranks {sorted(results)} finished in time", pytrace=False)
        for receiver in ready:
            rank = receivers.index(receiver)
            try:
                failure, results[rank] = pickle.loads(receiver.recv_bytes())
            except EOFError:
                failure = "it died"
            if failure:
                pytest.fail(f"rank {rank}: {failure}", pytrace=False)
    return [results[rank] for rank in range(len(receivers))]


def _rank(rank, sender, count, folder, backend, timeout, function, args, kwargs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    os.environ.update(LOCAL_WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)  # rebuilds torch's pool after the fork, before threads can race to
    try:
        dist.init_process_group(
            backend,
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=count,
            timeout=timedelta(seconds=timeout),
        )
        sender.send_bytes(pickle.dumps((None, function(*args, **kwargs))))
    except BaseException:
        sender.send_bytes(pickle.dumps((traceback.format_exc(), None)))
    time.sleep(timeout)  # until killed: a rank that left early would break the others' sockets
