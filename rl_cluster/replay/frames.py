"""Images in a replay buffer, where a frame that several stacked observations share is stored once."""

import math
from typing import Any

import numpy as np

from rl_cluster.replay.ring import Ring


class FrameLayout:
    """An image as a stack of frames. Its channels count as frames, since wrappers stack frames along them too."""

    def __init__(self, shape: tuple[int, ...], layout: str, dtype: Any) -> None:
        self.shape, self.dtype, self._channels_last = shape, np.dtype(dtype), layout == "hwc"
        self.depth = 1 if layout == "hw" else shape[-1 if self._channels_last else 0]
        self.frame_size = math.prod(shape) // self.depth

    def frames(self, images: np.ndarray) -> np.ndarray:
        """[images, depth, frame_size]"""
        return (np.moveaxis(images, -1, 1) if self._channels_last else images).reshape(len(images), self.depth, -1)

    def images(self, frames: np.ndarray) -> np.ndarray:
        return (frames.swapaxes(1, 2) if self._channels_last else frames).reshape(len(frames), *self.shape)


def store_frames(ring: Ring, frames: np.ndarray, first: np.ndarray | None) -> np.ndarray:
    """Stores the frames of successive images, except those that have only moved along from the image before.

    Returns their numbers in the ring, as [images, depth]. `first` has those of the first image, if it is stored.
    """
    depth = frames.shape[1]
    fresh = np.full(len(frames), depth)
    for shift in range(depth // 2, 0, -1):
        if depth % shift == 0:
            fresh[1:][(frames[1:, :-shift] == frames[:-1, shift:]).all((1, 2))] = shift
    fresh[0] = depth if first is None else 0
    new = frames[np.arange(depth) >= depth - fresh[:, None]]
    # Each image is the last `depth` frames of this sequence up to its own newest.
    sequence = np.r_[np.zeros(0, int) if first is None else first, ring.end : ring.end + len(new)]
    ring.append(new)
    return sequence[(np.cumsum(fresh) - fresh[0])[:, None] + np.arange(depth)]
