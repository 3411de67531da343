import numpy as np
import pytest
from gymnasium import spaces

from rl_cluster.envs.observations import VECTOR, ObservationCodec
from rl_cluster.maths.moments import EMPTY
from rl_cluster.networks.normaliser import CLIP, Normaliser


@pytest.mark.filterwarnings("error")
def test_a_huge_observation_is_clipped_without_a_warning():
    normaliser = Normaliser(ObservationCodec(spaces.Box(-np.inf, np.inf, (2,)), {}, None))
    normaliser.load({VECTOR: EMPTY._replace(mean=np.zeros(2), variance=np.full(2, 0.01))})
    assert normaliser.vector({VECTOR: np.float32([[3e38, -3e38]])}).tolist() == [[CLIP, -CLIP]]
