# A3C as Mnih et al. (2016) ran it, in "Asynchronous Methods for Deep Reinforcement Learning", on a small task.
# A round trip every five steps makes it far slower than the defaults.
env: CartPole-v1
algorithm: a3c
stop: {steps: 1e6}

# The paper had 16 workers, one for each core; so does this job on 16 cores.
envs_per_worker: 1
backend: plain
rollout_steps: 5
pushes_per_update: 1
max_staleness: 1e9  # No gradient is too old.

gamma: 0.99
gae_lambda: 1  # Plain n-step returns.
entropy_weight: 0.01
network: {shared: true}

optimizer: rmsprop  # Decay 0.99, with statistics shared by all workers.
learning_rate: 7e-4  # The paper drew it between 1e-4 and 1e-2 for each run.
schedule: linear

normalize_observations: false
normalize_returns: false
normalize_advantages: false
