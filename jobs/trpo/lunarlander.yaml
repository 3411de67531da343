env: LunarLander-v3
algorithm: trpo
workers: 2
envs_per_worker: 8
rollout_steps: 128
gamma: 0.995
gae_lambda: 0.97
entropy_weight: 0
kl_limit: 0.02
critic_learning_rate: 2e-3
epochs: 5
minibatch_size: 128
stop: {steps: 2e5}
