env: LunarLander-v3
algorithm: ppo
workers: 2
envs_per_worker: 8
rollout_steps: 128
gamma: 0.999
gae_lambda: 0.98
entropy_weight: 0.01
learning_rate: 2e-3
critic_learning_rate: 4e-3
momentum: 0.9
schedule: linear
epochs: 6
minibatch_size: 256
clip: 0.2
stop: {steps: 8e5}
