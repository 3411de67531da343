"""A replay buffer outlives its process, at a cost that follows what is new."""

import shutil

import numpy as np
import pytest

import rl_cluster
from rl_cluster.errors import JobError
from rl_cluster.replay.ring import Ring, joined
from rl_cluster.runs.checkpoints import ARRAYS, folder_of, load_checkpoint, serials
from rl_cluster.runs.preparation import prepare_resume, stored_job
from rl_cluster.runs.replay_files import REPLAY, ReplayFiles, copy_with_replay
from rl_cluster.runs.storage import fetch_run
from rl_cluster.runs.store import Stored

FILLING = {"env": "Pendulum-v1", "algorithm": "sac", "warm_up_steps": 10**6, "evaluation": {"seconds": 0}}


def stored_rows(path):
    rows = joined([read() for read in ReplayFiles(path, load_checkpoint(path).snapshot.record).readers()])
    return {name: part.values for name, part in rows.items()}


def resumed(run, steps, **settings):
    return rl_cluster.resume(run, stop={"steps": steps}, progress=False, **settings)


def test_a_resume_has_every_earlier_step_and_leaves_their_file_alone(train):
    run = train(**FILLING, stop={"steps": 3200})
    before, file = stored_rows(run.path), folder_of(run.path, REPLAY, 0) / ARRAYS
    written = file.stat().st_mtime_ns
    after = stored_rows(resumed(run, 3520).path)
    assert (before["previous"] >= 0).sum() == 3200 and (after["previous"] >= 0).sum() == 3520
    np.testing.assert_equal({name: rows[: len(before[name])] for name, rows in after.items()}, before)
    assert run.metrics[-1]["replay_steps"] == len(after["previous"]) and file.stat().st_mtime_ns == written


def test_a_resume_has_the_frames_of_images_too(train):
    job = {"env": "tests.methods.probes:Match", "env_kwargs": {"sees": "image"}, "minibatch_size": 4}
    run = resumed(train(**FILLING | job, stop={"steps": 64}), 128, warm_up_steps=0)
    frames = stored_rows(run.path)["frames of observation"]
    assert frames.dtype == np.uint8 and len(frames) == 128 + 128 // 4 and set(frames.ravel()) == {0, 200}


def test_many_saves_leave_few_files_and_write_each_row_a_few_times(tmp_path):
    files, ring, written = ReplayFiles(tmp_path, {}), Ring(10**6, (), np.int64), 0
    for first in range(0, 2560, 10):
        ring.append(np.arange(first, first + 10))
        files.add({"ring": ring.since(files.ends.get("ring", 0))})
        pieces = files.save()[REPLAY]
        written += pieces[-1]["bytes"]
        assert len(pieces) <= 9
    assert joined([read() for read in files.readers()])["ring"].values.tolist() == list(range(2560))
    assert written < 9 * 2560 * 8


def test_the_files_of_a_full_buffer_stop_growing(train):
    run = train(**FILLING, replay_bytes=20_000, checkpoint_seconds=0.001, stop={"steps": 20_000})
    assert serials(run.path, REPLAY)[-1] > 5
    assert sum(file.stat().st_size for file in run.path.glob(f"checkpoints/{REPLAY}-*/{ARRAYS}")) < 4 * 20_000
    assert resumed(run, 20_032, replay_bytes=10_000).metrics[-1]["replay_steps"] == 10_000 // 37


@pytest.mark.parametrize("damage", [shutil.rmtree, lambda folder: (folder / ARRAYS).write_bytes(b"")])
@pytest.mark.parametrize(("piece", "left"), [(0, 320), (1, 3200)])
def test_a_damaged_piece_is_reported_and_the_rest_goes_on(train, damage, piece, left):
    run = resumed(train(**FILLING, stop={"steps": 3200}), 3520)
    damage(folder_of(run.path, REPLAY, piece))
    assert "of the replay buffer is missing" in prepare_resume(run.path, stored_job(run.path, {})).notices[0]
    resumed(run, 3584, warm_up_steps=0)
    assert (stored_rows(run.path)["previous"] >= 0).sum() == left + 64 and run.metrics[-1]["gradient_steps"] == 32


@pytest.mark.parametrize(("answer", "steps"), [("keep", 704), ("drop", 64)])
def test_the_user_decides_whether_steps_of_another_environment_count(train, answer, steps):
    run = train(**FILLING, stop={"steps": 640})
    with pytest.raises(JobError, match="replay_on_change=keep"):
        resumed(run, 704, env_kwargs={"g": 2.0})
    resumed(run, 704, env_kwargs={"g": 2.0}, replay_on_change=answer)
    assert (stored_rows(run.path)["previous"] >= 0).sum() == steps


def test_a_resume_cannot_shrink_the_buffer_to_nothing_or_take_it_away(train):
    run = train(
        env="CartPole-v1", algorithm="q-learning", replay_bytes=1e6, stop={"steps": 64}, evaluation={"seconds": 0}
    )
    for size, reason in [(50, "the buffer needs at least"), (None, "would change the method")]:
        with pytest.raises(JobError, match=reason):
            resumed(run, 128, replay_bytes=size)


def test_a_ring_keeps_its_files_while_a_smaller_one_moves_on(tmp_path):
    files, rings = ReplayFiles(tmp_path, {}), {"large": Ring(1000, (), int), "small": Ring(5, (), int)}
    for first in range(0, 500, 100):
        for ring in rings.values():
            ring.append(np.arange(first, first + 100))
        files.add({name: ring.since(files.ends.get(name, 0)) for name, ring in rings.items()})
        files.save()
    assert joined([read() for read in files.readers()])["large"].values.tolist() == list(range(500))


def test_a_copy_of_a_checkpoint_and_a_stored_run_have_the_buffer(train, tmp_path):
    source = resumed(train(**FILLING, stop={"steps": 640}, storage=str(tmp_path / "store")), 1280)
    other = train(**FILLING, stop={"steps": 64}, seed=2)
    copy_with_replay(source.path, other.path)
    fetch_run(Stored(str(tmp_path / "store"), source.path.name), tmp_path / "fetched")
    for path in (other.path, tmp_path / "fetched"):
        np.testing.assert_equal(stored_rows(path), stored_rows(source.path))
    resumed(source, 1312), resumed(source, 1344)
    assert serials(tmp_path / "store" / source.path.name, REPLAY) == serials(source.path, REPLAY)
    assert 0 not in serials(source.path, REPLAY)
