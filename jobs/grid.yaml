# Learning rate against entropy bonus: 8 configurations of 3 seeds. Run with: rl-cluster tune
env: CartPole-v1
algorithm: a3c
workers: 0  # Each trial in one process, so one trial runs on each core.
stop: {return: 475, steps: 3e5}
tune:
  space:
    learning_rate: [3e-4, 1e-3, 3e-3, 1e-2]
    entropy_weight: [0, 0.05]
  seeds: 3
  rank_by: steps  # Most of them end at the ceiling of 500, so the return would not separate them.
