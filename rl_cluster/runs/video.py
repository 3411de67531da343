"""One episode of a policy, as a video file."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rl_cluster.envs.env_batch import read_mask
from rl_cluster.envs.env_calls import make_call
from rl_cluster.envs.loading import registered, users_code
from rl_cluster.envs.task import make_copy
from rl_cluster.envs.vector import make_vector
from rl_cluster.errors import JobError, import_extra
from rl_cluster.evaluation.environment import first_scenario
from rl_cluster.evaluation.results import step_limit
from rl_cluster.policy.policy import Policy
from rl_cluster.training.plan import Plan

# H.264 needs sides of even length.
FORMATS: dict[str, dict[str, Any]] = {".mp4": {"macro_block_size": 2}, ".gif": {"codec": "gif", "pix_fmt_out": "pal8"}}
DEFAULT_FPS = 30
ATARI_FPS = 60
ATARI_SCREEN = {"grayscale": False, "img_height": 210, "img_width": 160, "stack_num": 1}


class AtariScreen:
    """ale-py's vector environment cannot render, so a twin in full colour plays the same seed and actions."""

    def __init__(self, make: Callable[..., Any], frameskip: int) -> None:
        self._game, self._twin = make(), make(**ATARI_SCREEN)
        self.metadata = {"render_fps": ATARI_FPS / frameskip}

    def reset(self, seed: int) -> Any:
        self._screens = self._twin.reset(seed=seed)[0]
        return self._game.reset(seed=seed)

    def step(self, actions: np.ndarray) -> Any:
        self._screens = self._twin.step(actions)[0]
        return self._game.step(actions)

    def render(self) -> np.ndarray:
        return self._screens[0]

    def close(self) -> None:
        self._game.close()
        self._twin.close()


def _open(plan: Plan) -> Any:
    """One environment that can render; under ale-py and EnvPool, a batch of one."""
    job, task = plan.job, plan.task
    if task.backend == "ale":
        frameskip = (registered(job, task.spec).kwargs | job.env_kwargs)["frameskip"]
        return AtariScreen(lambda **kwargs: make_vector(job, "ale", task.spec, 1, **kwargs), frameskip)
    if task.backend == "envpool":
        return make_vector(job, "envpool", None, 1, render_mode="rgb_array")
    return make_copy(job, task, plan.env_index(job.worker_range[1]), render_mode="rgb_array")


def _frames(plan: Plan, env: Any, policy: Policy, greedy: bool, seed: int) -> Iterator[np.ndarray]:
    source = plan.task.mask_source
    for call in plan.env_calls:
        make_call(env, call)
    policy.reset()
    scenario = first_scenario(plan.job)
    observation, info = env.reset(seed=seed % 2**31, **({} if scenario is None else {"options": scenario}))
    yield _picture(env)
    for _ in range(step_limit(plan.job)):
        mask = read_mask(source, env, observation, info) if source else None
        observation, _, terminated, truncated, info = env.step(policy.act(observation, mask, greedy=greedy))
        yield _picture(env)
        if terminated or truncated:
            return


def _picture(env: Any) -> np.ndarray:
    try:
        frame = np.asarray(env.render())
    except NotImplementedError:
        frame = np.empty(0)
    if frame.shape[-3:][2:] != (3,) or frame.dtype != np.uint8:
        raise JobError("a video needs render() to return a uint8 array of shape (height, width, 3) in rgb_array mode")
    return np.ascontiguousarray(frame.reshape(frame.shape[-3:]))


def record_video(plan: Plan, policy: Policy, file: Path, greedy: bool, seed: int) -> None:
    if file.suffix.lower() not in FORMATS:
        raise JobError(f"the video's name should end in {' or '.join(FORMATS)}, and {file.name} does not")
    ffmpeg = import_extra("imageio_ffmpeg", "a video", "video")
    partial = file.with_name(f".partial.{file.name}")
    try:
        partial.touch()
    except OSError as error:
        raise JobError(f"cannot write {file}: {error.strerror}") from None
    try:
        with users_code("recording the video"), contextlib.closing(_open(plan)) as env:
            frames = _frames(plan, env, policy, greedy, seed)
            first = next(frames)
            fps = getattr(env, "metadata", {}).get("render_fps") or DEFAULT_FPS
            settings = {"fps": fps, "ffmpeg_log_level": "error", "macro_block_size": 1} | FORMATS[file.suffix.lower()]
            with contextlib.closing(ffmpeg.write_frames(str(partial), first.shape[1::-1], **settings)) as writer:
                writer.send(None)
                writer.send(first)
                for frame in frames:
                    writer.send(frame)
            partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
