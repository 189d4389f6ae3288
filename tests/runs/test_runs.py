import errno
import json
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxperturb as jp
from jaxperturb.io import images
from jaxperturb.runs import batches
from jaxperturb.runs.fingerprints import model_fingerprint
from jaxperturb.runs.journal import Journal
from tests.helpers import assert_close, linear_model, random_array, results_in

SHAPE, COUNT = (6, 8, 3), 12
LINEAR = linear_model(SHAPE, 3)


def _write(path, seed):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, SHAPE, np.uint8)).save(path)


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for index in range(COUNT):
        _write(f"in/{index % 3}/{index:02}.png", index)


def _run(out, model=LINEAR, inputs="in", **options):
    options = {"eps": 0.2, "steps": 3, "save_every": 4, "figures": 1} | options
    return jp.run_files(jp.pgd, model, inputs, out, **options)


def _stop_after(count):
    def progress(done, total):
        if done > count:
            raise KeyboardInterrupt

    return progress


def _batches_done(out):
    return Path(out, "journal/host-0.jsonl").read_text().count('{"batch"')


@pytest.mark.slow
def test_a_run_holds_what_the_method_gives_and_loads_back():
    model = linear_model(SHAPE, 3, -LINEAR.weights)
    _run("run", model, labels="folders", seed=5)
    run = jp.load_run("run")
    files, ids = ([row[name] for row in run.rows] for name in ("file", "id"))
    labels = [int(Path(file).parent.name) for file in files]
    options = {"eps": 0.2, "steps": 3, "key": 5, "ids": ids, "quantize": True}
    expected = jp.pgd(model, jp.load_images(files, model), labels, **options)
    assert [row["label"] for row in run.rows] == labels and expected.success.all()
    assert [row["steps"] for row in run.rows] == expected.steps.tolist()
    assert_close([run.arrays(row)["adversarial"] for row in range(COUNT)], expected.adversarial)
    right = sum(np.array(labels) == np.argmax(expected.input_logits, 1))
    assert 0 < right < COUNT, "an image that was wrong already is no success"
    assert run.summary.items() >= {"images": COUNT, "successes": right}.items()
    assert len(list(Path("run/pictures").iterdir())) == 1


def test_a_saved_run_is_a_sequence_of_rows_with_a_short_repr():
    run = _run("run", share=(0, 2))
    assert repr(run) == "SavedRun('run', attack pgd, 8 of 12 rows)"
    assert (len(run), run[-1], run[1:3], list(run)) == (8, run.rows[7], run.rows[1:3], run.rows)
    assert repr(_run("idle", share=(3, 4))) == "SavedRun('idle', not started)"


def test_the_curve_of_many_batches_is_that_of_one_call():
    pixels = np.random.default_rng(0).random((COUNT, *SHAPE), np.float32)
    labels = (np.asarray(LINEAR(pixels)).argmax(1) + (np.arange(COUNT) < 2)) % 3
    options = {"eps": np.float32([0.05, 0, 0.02]), "attack": "pgd", "steps": 3}
    run = jp.run_files(
        jp.robustness, LINEAR, jp.Dataset(pixels, labels), "r", save_every=4, **options
    )
    whole = jp.robustness(LINEAR, pixels, labels, **options)
    assert len(set(whole.accuracy)) == 3
    assert run.summary["accuracy"] == whole.accuracy.tolist()
    assert run.summary["flip_rate"] == whole.flip_rate.tolist()


def test_an_interrupted_run_keeps_its_rows_and_resumes():
    _run("whole")
    with pytest.raises(KeyboardInterrupt):
        _run("run", progress=_stop_after(4))
    part = jp.load_run("run")
    assert (len(part.rows), part.summary) == (4, None)
    assert len(Path("run/results.csv").read_text().splitlines()) == 5
    _run("run", save_every=None)
    assert results_in("run") == results_in("whole") and _batches_done("run") == 3
    _run("run")
    assert results_in("run") == results_in("whole") and _batches_done("run") == 3


@pytest.mark.parametrize("victim", ["image", "journal"])
def test_a_full_disk_loses_only_the_batch_that_met_it(monkeypatch, victim):
    _run("whole")
    save_image, append = batches.save_image, Journal.append

    def full_image(pixels, path):
        if not path.name.startswith("07"):
            return save_image(pixels, path)
        path.write_bytes(b"\x89PN")
        raise OSError(errno.ENOSPC, "No space left on device")

    def full_journal(journal, rank, number, records):
        append(journal, rank, number, records)
        if number == 1:
            file = journal.folder / "host-0.jsonl"
            file.write_bytes(file.read_bytes()[:-40])
            raise OSError(errno.ENOSPC, "No space left on device")

    fault = (
        (batches, "save_image", full_image)
        if victim == "image"
        else (Journal, "append", full_journal)
    )
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(*fault)
        _run("run")
    assert len(jp.load_run("run").rows) == 4
    _run("run")
    assert results_in("run") == results_in("whole")


def test_files_that_a_power_cut_lost_are_made_again():
    _run("run")
    before = results_in("run")
    next(Path("run/adversarial").glob("06-*")).write_bytes(b"")
    _run("run")
    assert results_in("run") == before and _batches_done("run") == 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": 0.1}, r"eps 0.2 \(not 0.1\)"),
        ({"seed": 1}, "seed 0"),
        ({"save_every": 2}, "save_every 4"),
        ({"fit": "pad"}, "preprocessing"),
        ({"labels": "folders"}, "other labels"),
        ({"inputs": "in/0"}, "other input files"),
        ({"model": linear_model(SHAPE, 3, random_array(144, 3, seed=1))}, "another model"),
        ({"model": jp.Classifier(lambda x: -LINEAR.apply(x), input_shape=SHAPE)}, "another model"),
        ({"share": (0, 2), "overwrite": True}, "several hosts"),
    ],
)
def test_another_run_is_refused_by_name(change, message):
    _run("run")
    before = results_in("run")
    with pytest.raises(ValueError, match=message):
        _run("run", **change)
    assert results_in("run") == before


def test_a_changed_input_is_refused_and_a_mended_one_is_done():
    _run("whole")
    good = Path("in/1/04.png").read_bytes()
    Path("in/1/04.png").write_bytes(good[:80])
    assert _run("run").summary["not_done"] == 1
    Path("in/1/04.png").write_bytes(good)
    _run("run")
    assert results_in("run") == results_in("whole")
    _write("in/1/04.png", 99)
    with pytest.raises(ValueError, match=r"04\.png has changed"):
        _run("run")


def test_a_folder_of_a_later_format_is_refused():
    settings = _run("run").settings | {"jaxperturb_run_format": 3}
    Path("run/settings.json").write_text(json.dumps(settings))
    for call in (jp.load_run, _run):
        with pytest.raises(ValueError, match="run format 3"):
            call("run")


@pytest.mark.parametrize("share", [(0, 1), (1, 2)])
def test_a_second_process_is_refused(share):
    errors = []

    def second_process():
        try:
            _run("run", share=share)
        except ValueError as error:
            errors.append(str(error))

    def progress(done, total):
        thread = threading.Thread(target=second_process)
        thread.start()
        thread.join()

    assert len(_run("run", progress=progress).rows) == COUNT
    assert set(errors) == {"Another process is running in run."}


def test_hosts_take_shares_with_or_without_a_common_disk():
    _run("whole")
    assert _run("idle", share=(3, 4)).rows == []
    assert _run("run", share=(1, 2)).summary is None
    assert [row["name"][:2] for row in jp.load_run("run").rows] == ["05", "06", "07", "08"]
    _run("apart", share=(0, 2))
    shutil.copytree("run", "apart", dirs_exist_ok=True)
    _run("run", share=(0, 2))
    _run("apart")
    assert results_in("run") == results_in("apart") == results_in("whole")
    assert _batches_done("apart") == 2


@pytest.mark.parametrize("labels", ["folders", "labels.csv"])
def test_an_oversized_file_costs_one_row_and_a_readme_none(monkeypatch, labels):
    Image.new("RGB", (40, 30)).save("in/2/large.png")
    Path("labels.csv").write_text("".join(f"{f.name},1\n" for f in Path("in").rglob("*.png")))
    Path("in/README").write_text("These are my photographs.")
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    rows = _run("run", labels=labels, save_every=7).rows
    errors = {Path(row["file"]).name: row["error"] for row in rows if row["status"] != "ok"}
    assert errors.keys() == {"large.png"} and "1,200 pixels" in errors["large.png"]


def _nan_on_black(weights, x):
    return LINEAR.function(weights, x) + jnp.log(x.max((1, 2, 3)) - 0.01)[:, None]


def test_an_image_on_which_the_model_gives_nan_costs_one_row():
    Image.new("RGB", SHAPE[1::-1]).save("in/0/03.png")
    model = jp.Classifier(_nan_on_black, LINEAR.weights, input_shape=SHAPE)
    rows = _run("run", model, "in/0", steps=0, eps=0, floats=True).rows
    assert [row["status"] for row in rows] == ["ok", "failed", "ok", "ok"]
    assert "NaN" in rows[1]["error"]
    with pytest.raises(ValueError, match=r"None of the images.*NaN"):
        _run("none", model, "in/0/03.png")
    assert not Path("none").exists()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (jp.optimize, {}, "a run takes a method that returns an Explanation"),
        (jp.pgd, {"epsilon": 1}, "`epsilon` is not a setting of pgd"),
        (jp.pgd, {"share": (2, 2)}, "from 0 to 1"),
        (jp.robustness, {"labels": "none"}, "needs labels"),
    ],
)
def test_mistakes_are_named(method, options, message):
    with pytest.raises(ValueError, match=message):
        jp.run_files(method, LINEAR, "in", "run", **options)
    assert not Path("run").exists()


def test_equal_weights_in_another_network_are_another_model(model):
    nodes = [n._replace(op="relu") if n.op == "silu" else n for n in model.function.nodes]
    graphs = model.function, replace(model.function, nodes=tuple(nodes))
    first, second = (model_fingerprint(jp.Classifier(graph, model.weights)) for graph in graphs)
    assert first != second
