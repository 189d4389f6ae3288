"""The program as real processes: killed, on several devices, and as the hosts of a cluster."""

import random
import signal
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import jaxperturb as jp
from tests.helpers import assert_close, output_of, results_in

pytestmark = pytest.mark.slow


def _devices(count):
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(count)}


def _photos(photo, count):
    for index in range(count):
        photo(f"in/{index % 10}/{index}.png", index)
    return "in"


def _wait_for_rows(process, journal):
    def batches():
        return journal.read_bytes().count(b"}]}") if journal.exists() else 0

    before = batches()
    while process.poll() is None and batches() == before:
        time.sleep(0.002)


def test_a_run_that_is_killed_again_and_again_ends_as_an_unbroken_one(launch, photo, model_file):
    command = "attack", _photos(photo, 400), "--model", model_file, "--eps", 0.3, "--save-every", 8
    output_of(launch(*command, "--out", "whole"))
    chance, counts = random.Random(0), []
    for how in [signal.SIGKILL] * 5 + [signal.SIGINT]:
        process = launch(*command, "--out", "run")
        _wait_for_rows(process, Path("run/journal/host-0.jsonl"))
        time.sleep(chance.uniform(0, 0.1))
        process.send_signal(how)
        output = output_of(process, 130 if how == signal.SIGINT else -how)
        counts.append(len(jp.load_run("run").rows))
    assert "The same command resumes in run" in output
    assert counts == sorted(set(counts)) and counts[-1] < 400
    assert f"{counts[-1]} of 400 image(s) are in run from before" in output_of(
        launch(*command, "--out", "run")
    )
    assert results_in("run") == results_in("whole")


def test_without_out_the_same_command_finds_its_folder_and_a_second_process_is_refused(
    launch, photo, model_file
):
    command = "attack", _photos(photo, 400), "--model", model_file, "--eps", 0.3, "--save-every", 8
    first = launch(*command)
    while first.poll() is None and not list(Path().glob("runs/*/journal")):
        time.sleep(0.002)
    first.send_signal(signal.SIGSTOP)
    assert "Another process is running" in output_of(launch(*command), 2)
    first.send_signal(signal.SIGCONT)
    assert "400 of 400" in output_of(first)


@pytest.mark.parametrize(
    ("options", "array", "column"),
    [
        ("explain --method pixel-mask --steps 2 --noise-samples 3 --scores", "mask", "insertion"),
        ("attack --eps 0.2 --steps 3 --norm l2 --floats", "adversarial", "steps"),
        ("defend --preset published", "restored", "restored_prediction"),
    ],
)
def test_devices_and_hosts_agree_with_one_device(launch, photo, model_file, options, array, column):
    command = *options.split(), _photos(photo, 23), "--model", model_file, "--figures", 0
    command += "--save-every", 9
    hosts = [
        launch(*command, "--out", "many", "--cluster", "0/2", **_devices(3)),
        launch(*command, "--out", "many", "--cluster", "auto", RANK="1", WORLD_SIZE="2"),
    ]
    output_of(launch(*command, "--out", "one", **_devices(1)))
    assert any("23 of 23 image(s) done. Report" in output for output in list(map(output_of, hosts)))
    one, many = jp.load_run("one"), jp.load_run("many")
    assert_close(*([row[column] for row in run.rows] for run in (many, one)), 1e-3)
    assert_close(*([run.arrays(row)[array] for row in range(23)] for run in (many, one)), 1e-3)


def _loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.parametrize(
    "options",
    ["-a resnet18 --augment crop-flip", "-a lenet --kernels1 1 --train-adv --adv-steps 2"],
)
def test_hosts_train_in_lockstep_as_one_device_would(launch, options):
    random_state = np.random.default_rng(0)
    images = random_state.integers(0, 256, (40, 16, 16, 3), np.uint8)
    np.savez("data.npz", x_train=images, y_train=np.arange(40) % 2)
    # Rounding can tip a ReLU, which moves the gradient by a percent. At a higher learning rate,
    # the next steps amplify that, on one device too.
    command = f"train -d data.npz --train-batch 16 --epochs 1 --lr 1e-5 {options}".split()
    command += "--attack", "pgd", "--eps", "0"
    output_of(launch(*command, "-c", "one", **_devices(1)))
    address = _loopback()
    variables = _devices(2) | {"JAX_COORDINATOR_BIND_ADDRESS": address}
    hosts = [
        launch(*command, "-c", "many", "--cluster", f"{rank}/2@{address}", **variables)
        for rank in range(2)
    ]
    assert ["Epoch 1/1" in output_of(host) for host in hosts] == [True, False]
    one, many = (torch.load(f"{name}/checkpoint.pth.tar") for name in ("one", "many"))
    for name, weight in one["state_dict"].items():
        np.testing.assert_allclose(many["state_dict"][name], weight, 1e-3, 2e-5, err_msg=name)
    moved = [
        torch.cat([s["momentum_buffer"].ravel() for s in c["optimizer"]["state"].values()])
        for c in (one, many)
    ]
    assert (moved[0] - moved[1]).norm() < 0.05 * moved[0].norm()
