"""Two real processes on loopback, with two simulated devices each."""

import signal
import socket

import pandas as pd
import pytest

from scaling.train.hosts import SILENT_SECONDS


@pytest.fixture
def start_hosts(start, lasting, tmp_path):
    def start_hosts(*options):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            cluster = {
                "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free.getsockname()[1]}",
                "JAX_NUM_PROCESSES": "2",
            }
        command = ("sweep", lasting, "--out", tmp_path, "--distributed", *options)
        return [start(*command, devices=2, JAX_PROCESS_ID=number, **cluster) for number in "01"]

    return start_hosts


def assert_same_runs(folder, undisturbed):
    ours, theirs = (pd.read_csv(path / "runs.csv") for path in (folder, undisturbed))
    for column in ("run", "tokens"):
        assert list(ours[column]) == list(theirs[column])[: len(ours)]
    for run, loss, expected in zip(ours["run"], ours["loss"], theirs["loss"], strict=False):
        assert loss == pytest.approx(expected, abs=2e-3)
        steps = [pd.read_csv(path / "runs" / run / "metrics.csv")["loss"] for path in (folder, undisturbed)]
        assert (steps[0] - steps[1]).abs().max() < 2e-3  # so every batch was the same


def test_two_hosts_give_the_losses_of_one_device(start_hosts, undisturbed, tmp_path):
    hosts = start_hosts("--set", "tokens=4800", "--set", "execution.microbatch=1")
    (first, log), (second, _) = (host.communicate(timeout=300) for host in hosts)
    assert [host.returncode for host in hosts] == [0, 0], log
    assert ("Wrote" in first, "Wrote" in second) == (True, False)
    assert set(pd.read_csv(tmp_path / "runs.csv")["devices"]) == {4}
    assert len(list(tmp_path.glob("runs/*/weights/ocdbt.process_*"))) == 2  # each wrote its own shards
    assert_same_runs(tmp_path, undisturbed)


@pytest.mark.slow
def test_a_signal_to_one_host_stops_both_and_one_device_resumes(
    start_hosts, until_midway, scaling, lasting, undisturbed, tmp_path
):
    hosts = start_hosts()
    until_midway(tmp_path, hosts[0])
    hosts[1].send_signal(signal.SIGTERM)
    logs = [host.communicate(timeout=120)[1] for host in hosts]
    assert [host.returncode for host in hosts] == [130, 130], logs
    scaling("sweep", lasting, "--out", tmp_path)
    assert_same_runs(tmp_path, undisturbed)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_host_dies_the_other_exits(start_hosts, until_midway, undisturbed, tmp_path, victim):
    hosts = start_hosts()
    until_midway(tmp_path, hosts[0])
    hosts[victim].kill()
    hosts[1 - victim].communicate(timeout=2 * SILENT_SECONDS + 10)
    assert hosts[1 - victim].returncode != 0
    again = start_hosts()
    logs = [host.communicate(timeout=600)[1] for host in again]
    assert [host.returncode for host in again] == [0, 0], logs
    assert "Training 1 of 2 runs" in logs[0]
    assert_same_runs(tmp_path, undisturbed)


def test_a_mistake_stops_every_host_with_its_cause(start_hosts):
    for host in start_hosts("--set", "corpus=nowhere"):
        log = host.communicate(timeout=120)[1]
        assert (host.returncode, "nowhere does not exist" in log, "Traceback" in log) == (1, True, False)
