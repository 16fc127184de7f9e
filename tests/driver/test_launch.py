"""The launch scripts with real torchrun, and real signals sent to their workers."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import pairwise

import psutil
import pytest

from tests.driver.runs import ROOT, SMALL, assert_same_run, column, train

OPTIONS = "--steps 24 --eval.every 24 --checkpoint.every 2 --log_every 1 --model.depth 1"
PATIENCE = 600


class Launched:
    def __init__(self, script, out, log, options, variables):
        self.out, self.log = out, log
        argv = [ROOT / "launch" / script, *SMALL, "--out", out, *f"{OPTIONS} {options}".split()]
        defaults = {"PYTHON": sys.executable, "RANKS": "2", "GLOO_SOCKET_IFNAME": "lo"}
        env = os.environ | defaults | {"OMP_NUM_THREADS": "1"} | variables
        with log.open("w") as file:
            self.process = psutil.Popen(argv, env=env, cwd=ROOT, stdout=file, stderr=file)

    def wait_for(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.002)
        return result

    def worker(self, rank):
        return next(p for p in self.process.children() if p.environ().get("RANK") == str(rank))

    def saving(self):
        return list(self.out.glob("checkpoints/*.partial"))

    def saved(self):
        return any(self.out.glob("checkpoints/step-????????"))

    def freeze(self, rank, when):
        """Stop a worker at a moment when the condition holds, and goes on holding."""
        worker = self.worker(rank)

        def caught():
            if not when():
                return False
            worker.suspend()
            self.wait_for(lambda: worker.status() == psutil.STATUS_STOPPED)
            return when() or worker.resume()

        self.wait_for(caught)
        return worker

    def finish(self):
        return self.process.wait(PATIENCE), self.log.read_text()

    def close(self):
        with suppress(psutil.NoSuchProcess):
            for process in [*self.process.children(recursive=True), self.process]:
                process.kill()


@pytest.fixture
def launch(tmp_path):
    with ExitStack() as stack:

        def start(script, options="", **variables):
            log = tmp_path / f"{time.monotonic_ns()}.log"
            job = Launched(script, tmp_path / "run", log, options, variables)
            stack.callback(job.close)
            return job

        yield start


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), OPTIONS, 2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(
    "engine", ["ddp", *(pytest.param(e, marks=pytest.mark.slow) for e in ("fsdp2", "deepspeed"))]
)
def test_workers_killed_in_a_step_and_in_a_save(engine, launch, tmp_path):
    job = launch("torchrun.sh", f"--engine {engine}", MAX_RESTARTS="2")
    job.wait_for(job.saved)
    job.freeze(1, when=lambda: not job.saving()).kill()
    job.wait_for(lambda: "resuming from step" in job.log.read_text())
    stale = job.saving()
    job.freeze(0, when=lambda: job.saving() not in ([], stale)).kill()
    status, output = job.finish()
    assert status == 0 and output.count("resuming from step") == 2, output
    assert not job.saving()
    assert_same_run(job.out, train(tmp_path / "unbroken", f"{OPTIONS} --engine {engine}", 2))


@pytest.mark.slow
def test_a_stalled_rank_ends_the_job_with_the_cause(launch):
    job = launch("torchrun.sh", "--steps 9999 --timeout_s 15")
    job.wait_for(job.saved)
    job.worker(1).suspend()
    status, output = job.finish()
    assert status != 0 and "stalled for more than timeout_s = 15" in output, output


@pytest.mark.slow
def test_sigterm_to_torchrun_saves_and_a_truncated_checkpoint_is_passed_over(launch, unbroken):
    job = launch("torchrun.sh")
    job.wait_for(job.saved)
    job.process.send_signal(signal.SIGTERM)
    status, output = job.finish()
    step = column(job.out, "step")[-1]
    assert status != 0 and f"stopped at step {step};" in output, output
    os.truncate(job.out / f"checkpoints/step-{step:08d}/rank-1-0.safetensors", 100)
    status, output = launch("torchrun.sh").finish()
    assert status == 0 and "is truncated or corrupt" in output, output
    assert_same_run(job.out, unbroken)


@pytest.mark.slow
def test_a_disk_that_fills_up_ends_the_job_with_the_cause(launch, unbroken):
    job = launch("torchrun.sh")
    job.wait_for(job.saved)
    job.worker(0).rlimit(psutil.RLIMIT_FSIZE, (50_000, 50_000))
    status, output = job.finish()
    assert status != 0 and "muon-dist: cannot write" in output, output
    assert launch("torchrun.sh").finish()[0] == 0
    assert_same_run(job.out, unbroken)


@pytest.mark.slow
def test_two_nodes_on_loopback_outlive_a_killed_worker(launch, unbroken):
    variables = {"NODES": "2", "RANKS": "1", "NODE_ADDRESS": "127.0.0.1"}
    variables["RENDEZVOUS"] = f"127.0.0.1:{free_port()}"
    nodes = [launch("multinode.sh", **variables) for _ in range(2)]
    nodes[1].wait_for(nodes[1].saved)
    nodes[1].process.children()[0].kill()
    statuses, outputs = zip(*(node.finish() for node in nodes), strict=True)
    assert statuses == (0, 0) and "resuming from step" in "".join(outputs), outputs
    assert_same_run(nodes[0].out, unbroken)


@pytest.mark.slow
def test_deepspeeds_launcher(launch, unbroken, deepspeed):
    job = launch("deepspeed.sh", "--zero_stage 3", MASTER_PORT=str(free_port()))
    status, output = job.finish()
    assert status == 0 and "deepspeed on 2 x cpu" in output, output
    assert_same_run(job.out, unbroken, 1e-3)


def test_train_needs_no_launcher_and_no_config(reference, tmp_path):
    argv = [sys.executable, "-m", "muon_dist", "train", *SMALL, "--out", tmp_path]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(argv, env=env, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "step 6/6" in done.stdout and "\x1b" not in done.stdout
    assert_same_run(tmp_path, reference)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "deepspeed --zero_stage 3"])
def test_a_gpu_run_resumes_and_follows_the_cpu(engine, launch):
    options = "--optimizer.decay_fraction 0 --precision bfloat16"
    for steps in (12, 24):
        on_gpu = f"{options} --steps {steps} --device cuda --engine {engine}"
        job = launch("torchrun.sh", on_gpu, RANKS="1")
        status, output = job.finish()
        assert status == 0, output
    argv = [*SMALL, *f"{OPTIONS} {options}".split(), "--out", job.out.with_name("cpu")]
    subprocess.run([sys.executable, "-m", "muon_dist", "train", *argv], cwd=ROOT, check=True)
    assert column(job.out, "loss") == pytest.approx(column(argv[-1], "loss"), rel=0.05)


@pytest.mark.slow
def test_soak_memory_stays_flat(launch):
    options = "--steps 5000 --eval.every 500 --checkpoint.every 250 --log_every 10 --batch_size 2"
    job = launch("torchrun.sh", options)
    memory, cpu = [], []
    for step in (1000, 2000, 3000, 4000, 4750):
        while not (job.out / f"checkpoints/step-{step:08d}").exists():
            assert job.process.poll() is None, job.log.read_text()
            time.sleep(0.2)
        workers = [job.worker(rank) for rank in range(2)]
        memory.append(max(worker.memory_info().rss for worker in workers) / 2**20)
        cpu.append((step, sum(sum(worker.cpu_times()[:2]) for worker in workers) / 2))
    assert job.finish()[0] == 0
    assert column(job.out, "step") == list(range(1, 5001))
    steps = [round(1e3 * (u - t) / (b - a), 1) for (a, t), (b, u) in pairwise(cpu)]
    print(f"resident MiB {[round(m, 1) for m in memory]}, CPU ms a step on a rank {steps}")
    assert memory[-1] - memory[0] < 10
