import imageio_ffmpeg
import numpy as np
import pytest
from typer.testing import CliRunner

import rl_cluster
from rl_cluster import JobError
from rl_cluster.cli.main import app
from tests.probes import Clock

BRIEF = {"stop": {"steps": 1}, "envs_per_worker": 1}


class Brightens(Clock):
    def render(self):
        return np.full((15, 21, 3), 60 * self.time, np.uint8)


def frames_of(file):
    about, *frames = imageio_ffmpeg.read_frames(str(file))
    return np.array([np.frombuffer(frame, np.uint8).reshape(*about["size"][::-1], 3) for frame in frames])


@pytest.mark.parametrize("name", ["film.mp4", "film.gif"])
def test_a_video_shows_an_episode_from_first_frame_to_last(train, tmp_path, name):
    rl_cluster.evaluate(train(env=Brightens, **BRIEF), 1, env=Brightens, video=tmp_path / name)
    assert frames_of(tmp_path / name).mean((1, 2, 3)) == pytest.approx([0, 60, 120, 180], abs=5)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize(
    ("env", "backend", "size"),
    [("CartPole-v1", "native", (400, 600)), ("CartPole-v1", "envpool", (400, 600)), ("ALE/Pong-v5", "ale", (210, 160))],
)
def test_the_command_films_each_back_end(train, tmp_path, monkeypatch, env, backend, size):
    run = train(env=env, backend=backend, env_kwargs={"max_episode_steps": 6}, network={"hidden": [8]}, **BRIEF)
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["evaluate", str(run.path), "--episodes", "1", "--video", "film.mp4"])
    assert "mean return" in result.stdout
    frames = frames_of(tmp_path / "film.mp4")
    assert frames.shape == (7, *size, 3) and frames.std() > 5


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("film.mp4", r"needs render\(\)"), ("film.txt", r"\.mp4 or \.gif"), ("absent/film.mp4", "cannot write")],
)
def test_a_refusal_leaves_no_file(train, tmp_path, name, complaint):
    run = train(env=Clock, **BRIEF)
    with pytest.raises(JobError, match=complaint):
        rl_cluster.evaluate(run, env=Clock, video=tmp_path / name)
    assert list(tmp_path.iterdir()) == [run.path]
